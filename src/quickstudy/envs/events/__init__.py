"""Event-driven simulations on SimPy."""
