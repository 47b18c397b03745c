"""Transformers' Trainer for a parallelized model. Import it from `fusedtp.hf`."""
