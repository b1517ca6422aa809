"""Scoring a model on val and test, test-time adaptation, and the checks that the scores are honest."""
