"""fusedtp's benchmarks. Run `python -m fusedtp bench --help`."""
