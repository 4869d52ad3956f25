"""Compiled kernels, for float32 on a CPU."""
