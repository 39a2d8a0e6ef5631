"""The simulators that come with quickstudy."""
