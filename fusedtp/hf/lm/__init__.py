"""What is particular to language models: their loss, log-probabilities and `generate`."""
