"""Cards of the built-in datasets."""
