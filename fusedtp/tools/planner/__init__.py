"""`python -m fusedtp plan`: predicts the time and the memory of each way to train a model."""
