"""Turns images into a method's inputs: views, backbones, and the feature bank."""
