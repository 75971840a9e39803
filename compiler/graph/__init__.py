"""The operations that meshes are written in, run on arrays or traced into the IR."""
