"""Benchmarks. `python -m bench` times the kernels and estimators; the other modules run as `python -m bench.NAME`."""
