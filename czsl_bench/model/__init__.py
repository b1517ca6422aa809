"""A method as the module that is trained: how it is built, saved and loaded."""
