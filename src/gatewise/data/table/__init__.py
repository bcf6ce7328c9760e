"""A table of columns, and what its cells mean: roles, labels, ids, numbers and times."""
