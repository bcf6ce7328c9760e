"""A trained network without torch: recorded once as a graph, then run on NumPy and the kernels, or
exported."""
