"""Experience that outlives a collection."""
