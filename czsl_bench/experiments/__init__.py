"""From settings to an experiment. `resolve` is the only place that puts one together."""
