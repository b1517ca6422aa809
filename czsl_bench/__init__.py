"""A benchmark harness for compositional zero-shot learning."""

__version__ = "0.1.0"
