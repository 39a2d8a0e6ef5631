"""A user's simulator as a task family. Start at `families`, which makes one from a `recipe`."""
