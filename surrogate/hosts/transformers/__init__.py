"""All that is particular to transformers and torch."""
