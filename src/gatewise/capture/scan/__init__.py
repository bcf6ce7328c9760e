"""The body of a user's loop into a step: record its calls of torch, trace those, and take the batch out."""
