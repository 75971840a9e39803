"""The operations that meshes and models are written in, run on arrays or traced into the IR."""
