"""Makes PEFT's adapters work on a parallelized model."""
