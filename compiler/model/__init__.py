"""Whole models: their checkpoints, their families, and the way from one to an artifact."""
