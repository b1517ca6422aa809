"""A benchmark harness for compositional zero-shot learning. docs/reference/python-api.md says what is public."""

from czsl_bench.errors import UserError
from czsl_bench.scripting import dataset, evaluate, load, load_results, run
from czsl_bench.version import __version__

__all__ = ["UserError", "__version__", "dataset", "evaluate", "load", "load_results", "run"]
