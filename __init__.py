"""hdcc: compile fitted meshes to exact integer arithmetic, and run them."""
