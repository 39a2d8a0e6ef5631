"""Each makes a task family of one kind of simulator."""
