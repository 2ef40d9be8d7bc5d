"""Compiles a model's programs, and reports the kernels, FLOPs, memory traffic and time of each stage."""
