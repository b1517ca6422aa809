"""Splits, word vectors, views, backbones and the feature bank."""
