"""Sequence-to-sequence learning with attention."""

from gatewise import moved

__getattr__ = moved.lookup(__name__)
