"""Closed-form fits of a window, from sums over its inputs and updates. They need no model."""
