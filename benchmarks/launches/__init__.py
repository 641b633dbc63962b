"""The work of the CUDA path, counted without a GPU."""
