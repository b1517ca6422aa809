"""The tools that keep the manual in docs/ up to date. CONTRIBUTING.md says when to run them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
