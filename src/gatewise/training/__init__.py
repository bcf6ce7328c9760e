"""The training loop that every task shares, with its optimiser, checkpoints and history."""
