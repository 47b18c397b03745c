"""fusedtp's benchmarks. Run `python -m fusedtp bench --help`, or `python -m bench --help` in a checkout."""
