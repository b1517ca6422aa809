"""The process in which a seed runs: its rank, and the heartbeat that its supervisor watches."""
