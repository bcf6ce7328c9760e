"""Functions that are built from the primitive operations, for both front ends."""
