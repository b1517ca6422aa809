"""Builds the tables, plots and numbers of a paper from a suite."""
