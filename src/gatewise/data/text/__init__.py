"""Texts, tagged sentences and pairs, and their tokens and features."""
