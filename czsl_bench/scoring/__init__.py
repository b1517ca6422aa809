"""Scores a model on val and test, runs test-time adaptation, and checks that the scores follow the rules."""
