"""Methods that learn from replayed steps."""
