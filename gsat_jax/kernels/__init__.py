"""Platform dispatch, and Pallas kernels for accelerators."""
