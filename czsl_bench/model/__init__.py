"""Builds, saves and loads the module that is trained: a method together with its backbone."""
