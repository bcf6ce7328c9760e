"""The front end for torch."""
