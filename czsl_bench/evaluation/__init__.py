"""Score summaries, metrics and statistics."""
