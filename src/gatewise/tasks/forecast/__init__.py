"""Probabilistic forecasting."""
