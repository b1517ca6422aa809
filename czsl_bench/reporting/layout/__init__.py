"""From a leaderboard to a table: its blocks, columns, cells and notes."""
