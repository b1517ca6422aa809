"""Turns settings into an experiment. `resolve` is the only function that constructs one."""
