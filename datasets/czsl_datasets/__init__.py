"""The cards of the built-in datasets."""
