"""Finds methods and datasets by name, and reads, hashes and imports a method's source."""
