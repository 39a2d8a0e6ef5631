"""Learning from demonstrations (`bc`, `mcpo`), or from another run (`warm_start`)."""
