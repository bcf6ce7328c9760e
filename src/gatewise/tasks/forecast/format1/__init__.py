"""The autoregressive forecaster that model files of format 1 hold. They keep their forecasts."""
