"""Decides which experiments and seeds a command runs, and runs them."""
