"""Matrix multiplication: the register tile, and the packing of weights."""
