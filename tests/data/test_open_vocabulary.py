"""Splits whose val and test have new words, from the labels to the table."""

import csv
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image

import czsl_bench
from czsl_bench.data.standard import read_metadata
from czsl_bench.errors import UserError
from support import SHARED, invoke, needs_shared, plan, table_rows, train, write, write_standard


def test_an_open_vocabulary_has_five_groups_and_marks_closed_vocabulary_methods(own_toy, clip):
    labels = own_toy.with_name("new.csv")
    invoke("data", "split", own_toy, "--output", labels, "--new-words", 0.25)
    (_, record), *_ = train("csp,visprod", labels, clip | {"protocol.words": "backbone"})
    counts = json.loads(invoke("data", "verify", labels, "--json").stdout)["counts"]
    assert (counts["new_attrs"], counts["new_objs"], record["dataset"]) == (1, 1, "toy-new")
    assert plan("csp", own_toy, clip).experiments[0].experiment.run.dataset == "toy"
    assert {"seen_pair", "unseen_pair", "new_attr", "new_obj", "new_both"} <= record["metrics"]["test"].keys()
    assert {row["method"]: row["closed_vocabulary"] for row in table_rows()} == {"csp": False, "visprod": True}
    assert all(
        "New both" in invoke("table", "--format", "markdown", "--layout", each).stdout for each in ("paper", "ranking")
    )
    assert czsl_bench.load("csp").scores("test").figures() == pytest.approx(record["metrics"]["test"])


@pytest.fixture
def repository(toy):
    """The toy as C-GQA, and its split's pickle and metadata as the authors' repository has them."""
    rows = list(csv.DictReader(toy.read_text().splitlines()))
    rows = [row | {"image": row["image"].removeprefix("images/")} for row in rows]
    shutil.copytree(toy.parent / "images", write_standard(Path("data/cgqa"), rows) / "images")
    keys = [
        f"{group}_{part}"
        for group in ("sa_so", "sa_so_unseen_comp", "ua_so", "sa_uo", "ua_uo")
        for part in ("va", "te")
    ]
    lists = {key: [] for key in ["sa_so_tr", *keys]}
    for row in rows:
        lists[{"train": "sa_so_tr", "val": "ua_so_va", "test": "sa_so_te"}[row["set"]]].append(
            (row["attr"], row["obj"])
        )

    def packed(splits=lists):
        torch.save(rows, "metadata.t7")
        with zipfile.ZipFile("ov-czsl.zip", "w") as zipped:
            for name in ("CGQA", "MIT"):
                zipped.write("metadata.t7", f"ov-czsl/Data_files/{name}/metadata_open_vocab.t7")
                zipped.writestr(f"ov-czsl/Data_files/{name}/{name}_splits.pkl", pickle.dumps(splits))
        return "ov-czsl.zip"

    return packed


def test_a_published_open_vocabulary_uses_the_images_that_are_there(repository):
    with pytest.raises(UserError, match="data fetch mit-states"):
        invoke("data", "fetch", "mit-states-open-vocabulary", "--from", repository())
    for splits, message in (({"sa_so_tr": os.getcwd}, "needs posix.getcwd"), ({"sa_so_tr": []}, "the split's lists")):
        with pytest.raises(UserError, match=message):
            invoke("data", "fetch", "cgqa-open-vocabulary", "--from", repository(splits))
    invoke("data", "fetch", "cgqa-open-vocabulary", "--from", repository())
    Path("data").rename("moved")
    found = [
        json.loads(invoke("data", "verify", name, "--json", "--set", "paths.data=moved").stdout)
        for name in ("cgqa", "cgqa-open-vocabulary")
    ]
    assert found[0]["fingerprint"] == found[1]["fingerprint"]
    assert not [path for path in Path("moved").rglob("*") if path.is_symlink()]
    Path("moved/cgqa").rename("elsewhere")
    with pytest.raises(UserError, match=r"uses the images of .*cgqa, which is not there"):
        invoke("data", "verify", "moved/cgqa-open-vocabulary")
    # Release 0.2.0 made a link where there is now a file with the path.
    Path("moved/cgqa-open-vocabulary/images_from.txt").unlink()
    Path("moved/cgqa-open-vocabulary/images").symlink_to("../../elsewhere/images")
    assert found[0]["fingerprint"] in invoke("data", "verify", "moved/cgqa-open-vocabulary").stdout


@needs_shared
def test_cgqas_open_vocabulary_has_its_published_counts():
    metadata, lists = (
        SHARED / "data/splits/cgqa/metadata_open_vocab_cgqa.t7",
        SHARED / "data/splits/cgqa-open-vocabulary",
    )
    images = write("data/cgqa/compositional-split-natural/train_pairs.txt", "").parents[1] / "images"
    images.mkdir()
    Image.new("RGB", (8, 8)).save("one.bmp")
    stand_in = Path("one.bmp").read_bytes()
    for number, name in enumerate({row["image"] for row in read_metadata(metadata)}):
        (images / name).write_bytes(stand_in + str(number).encode())
    told = invoke("data", "fetch", "cgqa-open-vocabulary", "--from", metadata, "--from", lists).stderr
    assert "these 98 are always wrong" in " ".join(told.split()) and "cannot be compared" not in " ".join(told.split())
