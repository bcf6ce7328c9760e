"""Kernels for large matrix states: each tile of the state goes through all steps before the next starts."""
