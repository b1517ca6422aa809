"""The example notebook, and `czsl_bench.run` as a notebook calls it."""

import re

import nbclient
import nbformat
import pytest

import czsl_bench
from czsl_bench.api import Method
from support import ROOT


def test_the_notebook_shows_progress_a_table_and_a_plot():
    notebook = nbformat.read(ROOT / "examples" / "new_method.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=400).execute()
    *_, training, table, plot = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
    progress = "".join(output.text for output in training)
    assert len(re.findall(r"seed \d: done", progress)) == 4 and "\x1b" not in progress
    assert "<td>cosine</td>" in table[0].data["text/html"]
    assert "image/png" in plot[0].data


@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_class_is_refused_with_what_to_do(in_a_list):
    class Mine(Method):
        pass

    with pytest.raises(czsl_bench.UserError, match=r"the class Mine.*%%writefile"):
        czsl_bench.run(["compcos", Mine] if in_a_list else Mine, "shapes")
