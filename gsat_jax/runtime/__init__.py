"""Compilation, devices, processes, padded shapes and random keys."""
