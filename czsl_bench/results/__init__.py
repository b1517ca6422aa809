"""Records, leaderboards and their renderers. Nothing here imports torch or Ray."""
