"""`--ray`: the sampler's slots spread over a cluster. Start at `backend`."""
