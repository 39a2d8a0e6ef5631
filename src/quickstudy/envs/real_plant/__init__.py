"""What a real plant adds to its simulator: noise, delay, and conditions that change."""
