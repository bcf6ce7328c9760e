"""The seven tasks, a package for each, and what they share."""
