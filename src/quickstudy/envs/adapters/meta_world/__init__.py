"""Meta-World's ML benchmarks (Yu et al. 2019, arXiv 1910.10897), on the host back end."""
