"""The stored formats, the ids of experiments, and the runs folder."""
