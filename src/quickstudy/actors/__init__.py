"""What acts: each is written for one slot, and the sampler batches it."""
