"""The parts of `from_pretrained`. Transformers builds the model from tensors that stay in their files, and each rank
reads its blocks of them once the model is sharded."""
