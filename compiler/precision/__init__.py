"""Rounding affine maps to integers, and choosing how many bits each one gets."""
