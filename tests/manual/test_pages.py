"""The manual agrees with the source."""

import inspect
import re

import czsl_bench
from czsl_bench import api, layers
from manual.blocks import outdated_pages
from support import ROOT

DOCS = ROOT / "docs"


def test_the_generated_blocks_are_current():
    assert list(outdated_pages()) == [], "Run `python -m manual`."


def test_the_contract_names_every_field_and_hook():
    contract = (DOCS / "reference" / "contract.md").read_text(encoding="utf-8")
    names = [*api.Task.__annotations__, *api.Batch._fields, *api.Needs.__annotations__, *api.Sizes.__annotations__]
    names += [name for name in vars(api.Method) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", contract)] == []


def test_every_public_name_has_a_docstring():
    public = [getattr(module, name) for module in (czsl_bench, api, layers) for name in module.__all__]
    defined = [each for each in public if inspect.isclass(each) or inspect.isfunction(each)]
    assert [each for each in defined if not each.__doc__] == []


def test_every_file_that_the_architecture_names_exists():
    page = (DOCS / "architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`([a-z_/]+(?:\.py|/))`", page)
    missing = [name for name in named if not ((ROOT / name).exists() or (ROOT / "czsl_bench" / name).exists())]
    assert named and missing == []


def test_every_page_that_the_source_names_exists():
    folders = ("czsl_bench", "methods", "datasets", "benchmarks", "examples")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".toml")]
    text = "".join(path.read_text(encoding="utf-8") for path in [*sources, ROOT / "bench.toml"])
    named = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert named and [page for page in named if not (ROOT / page).exists()] == []
