"""Starting a run, and the loop that takes it to its budget."""
