"""Implements `data fetch`, which makes a dataset or a vectors file from URLs, archives and incomplete folders."""
