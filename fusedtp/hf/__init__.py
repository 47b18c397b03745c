"""All that knows Transformers or PEFT. Private."""
