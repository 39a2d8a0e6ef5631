"""Collecting on a Ray cluster. Each shard is a whole sampler, for a block of the slots."""
