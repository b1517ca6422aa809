"""Prevents a method's code from disturbing the harness or another method."""
