"""One adapter for each kind of simulator. `host` takes any Gymnasium environment."""
