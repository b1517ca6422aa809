"""Implements `czsl-bench verify`, which checks that the files of a pack or a run support its results."""
