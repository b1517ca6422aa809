"""Benchmarks of speed and memory. docs/reference/speed.md has their results and explains how they are measured."""
