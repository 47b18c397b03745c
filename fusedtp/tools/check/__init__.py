"""`python -m fusedtp check`: compares operations and whole models with their dense results."""
