"""Types, protocols, spaces and errors. NumPy only."""
