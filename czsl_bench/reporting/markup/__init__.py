"""Writes tables as Markdown, LaTeX and CSV. All text that comes from a user is escaped."""
