"""Measurements. docs/speed.md has their figures and method."""
