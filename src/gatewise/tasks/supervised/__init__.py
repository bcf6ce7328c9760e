"""What the classifier and the regressor share: they differ only in the answers that they learn."""
