"""Trains one seed of an experiment."""
