"""Kernels that take a batch of whole sequences forwards and backwards."""
