"""What import-linter cannot say about the layout and the dependencies."""

import re

from support import ROOT


def test_the_harness_names_no_method_and_methods_use_only_the_public_api():
    for path in (ROOT / "czsl_bench").rglob("*.py"):
        code = re.sub(r'""".*?"""', "", path.read_text(), flags=re.DOTALL)
        assert not re.search("oadis|compcos|graphemb|symnet|czsl_methods", code, re.IGNORECASE), path
    for path in (ROOT / "methods" / "czsl_methods").glob("*.py"):
        assert set(re.findall(r"(?:from|import) (czsl_bench\S*)", path.read_text())) <= {
            "czsl_bench.api",
            "czsl_bench.layers",
        }
