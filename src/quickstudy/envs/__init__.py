"""Task families, and the adapters that make one from a simulator."""
