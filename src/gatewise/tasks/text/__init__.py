"""The features and the network for whole texts, which the classifier and the regressor share."""
