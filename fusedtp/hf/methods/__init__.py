"""Makes the methods of Transformers and PEFT that read or change weights work on a parallelized model."""
