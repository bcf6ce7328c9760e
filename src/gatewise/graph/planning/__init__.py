"""From a lowered step to the loops and products of its forward and backward passes."""
