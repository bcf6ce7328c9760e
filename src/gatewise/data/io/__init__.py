"""File formats and Python's containers, to and from a `Table`."""
