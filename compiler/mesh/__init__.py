"""Meshes: their forms, their files, and the way from one to an artifact."""
