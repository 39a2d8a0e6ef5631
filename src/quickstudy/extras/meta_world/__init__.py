"""Meta-World's benchmarks as families (`family`), and its rules for scoring (`scores`)."""
