"""Text for a whole model: its tokenizer, its chat template, and conversations."""
