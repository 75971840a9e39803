"""Differential testing: the engines against each other, and against someone else's."""
