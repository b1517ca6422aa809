"""Starts the processes that train a seed, with or without Ray, and decides their resources."""
