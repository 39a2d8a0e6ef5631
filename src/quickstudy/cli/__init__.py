"""The command line: parsing and printing. `main` calls `run` in the command's own module."""
