"""Builds tables from a leaderboard: their blocks, columns, cells and notes."""
