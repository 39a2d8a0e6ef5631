"""`quickstudy play`: episodes as a video or in a window. Start at `episodes`."""
