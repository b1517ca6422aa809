"""Gives the tests the files in examples/, which the manual includes."""

from support import ROOT, write

EXAMPLES = ROOT / "examples"


def example_source(name):
    return (EXAMPLES / "methods" / f"{name}.py").read_text(encoding="utf-8")


def add_example(name):
    """Copies an example method, and its card if it has one, into methods/ of the working folder."""
    for path in (EXAMPLES / "methods").glob(f"{name}.*"):
        write(f"methods/{path.name}", path.read_text(encoding="utf-8"))
