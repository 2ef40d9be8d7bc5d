"""Compares G-SAT's speed with reference implementations of the same network in ONNX Runtime and PyTorch."""
