"""Sequences of sensor readings, and sound."""
