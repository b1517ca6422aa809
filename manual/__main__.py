"""Rewrites the generated blocks of the manual. Run it as `python -m manual`."""

from manual import ROOT
from manual.blocks import outdated_pages

for page, text in outdated_pages().items():
    page.write_text(text, encoding="utf-8", newline="\n")
    print(f"Updated {page.relative_to(ROOT)}")
