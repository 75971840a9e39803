"""Quantising one matrix: Hadamard rotation, Hessian, GPTQ and codebook. It knows only arrays."""
