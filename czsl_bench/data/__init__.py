"""Reads, verifies and fetches datasets and word vectors."""
