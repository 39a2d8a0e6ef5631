"""Networks, distributions, actors and the normalizer."""
