"""Forecasts of each series from its own history alone: seasonal indices, then exponential smoothing."""
