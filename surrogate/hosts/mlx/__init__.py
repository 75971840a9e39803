"""All that is particular to mlx-lm."""
