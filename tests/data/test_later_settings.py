"""Several true attributes, open vocabularies and few shots, from the labels to the table."""

import csv
import json
import logging
import os
import pickle
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import czsl_bench
from czsl_bench.data.splitter import Shares, assign
from czsl_bench.data.standard import read_metadata
from czsl_bench.errors import UserError
from czsl_bench.evaluation.metrics import auc
from czsl_bench.evaluation.summary import Summary
from support import PLUGIN, SHARED, invoke, needs_shared, plan, table_rows, train, write, write_standard


def with_also(labels, cell="Blue; green", rows=",red,"):
    header, *lines = labels.read_text().splitlines()
    return write(labels, "\n".join([f"{header},Also", *(f"{line},{cell * (rows in line)}" for line in lines)]))


def test_several_attributes_are_judged_by_the_filtered_figures(own_toy, caplog):
    ((_, before),) = train("compcos", own_toy)
    with caplog.at_level(logging.WARNING):
        ((folder, record),) = train(
            "compcos",
            with_also(own_toy, "Blue; green ;dark grey|red;shiny", ","),
            {"train.epochs": 4, "train.lr": 3e-5},
        )
    assert "'also' has shiny, which no row has" in caplog.text and "auc_filtered@1" not in before["metrics"]["test"]
    val, test = record["metrics"]["val"], record["metrics"]["test"]
    assert max(entry["val_auc"] for entry in record["val_curve"]) == val["auc_filtered@1"] != val["auc@1"]
    assert auc(Summary.load(folder.summary("test")).filtered, 1) == test["auc_filtered@1"]
    assert "Filtered AUC" in invoke("table", "--format", "markdown", "--where", "epochs=4").stdout
    assert czsl_bench.load(folder.path).scores("test").figures() == pytest.approx(test)
    for part in ("val", "test"):
        invoke("export", folder.path, "--split", part, "--output", f"{part}.npz")
    arrays, line = dict(np.load("test.npz")), ["--dataset", own_toy, "--val", "val.npz", "--test", "test.npz"]
    for name, left_out in {"named": ["also"], "told": ["images"]}.items():
        np.savez(
            "test.npz",
            **{key: x[::-1] if x.shape[:1] == (22,) else x for key, x in arrays.items() if key not in left_out},
        )
        invoke("import", name, *line)
    assert [row["test_auc_filtered@1"] for row in table_rows() if row["imported"]] == [test["auc_filtered@1"]] * 2
    for also, message in (({}, "needs 'images' or 'also'"), ({"also": np.roll(arrays["also"], 1, 1)}, "does not give")):
        np.savez("test.npz", **{key: x for key, x in arrays.items() if key not in ("also", "images")}, **also)
        with pytest.raises(UserError, match=message):
            invoke("import", "third", *line)


def test_rows_and_a_column_say_the_same_and_an_empty_column_nothing(toy, own_toy):
    def dataset():
        return plan("compcos", own_toy).experiments[0].experiment.dataset

    plain = own_toy.read_text()
    assert plan("compcos", with_also(own_toy, "")).identities() == plan("compcos", toy).identities()
    write(
        own_toy,
        plain
        + "".join(
            f"{line.replace(',red,', ',blue,')}\n"
            for line in plain.splitlines()
            if ",red," in line and "train" not in line
        ),
    )
    by_rows = dataset()
    with_also(write(own_toy, plain), "blue")
    for each in (by_rows, dataset()):
        labels, others = each.split.labels[each.split.rows("test")], each.other_pairs("test")
        told = {
            (*each.split.names(np.array([label]))[0], each.split.names(own)[0][0])
            for label, own in zip(labels, others, strict=True)
            if own[0] >= 0
        }
        assert each.filtered and {(attr, other) for attr, _, other in told} - {("blue", "red")} == {("red", "blue")}


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.25]))
def test_a_split_shows_no_held_out_pair_or_word_in_training(seed, new_words):
    chance = np.random.default_rng(seed)
    labels = [(f"a{attr}", f"o{obj}") for attr in range(8) for obj in range(8) for _ in range(5)]
    units = [str(row) for row in range(len(labels))]
    also = {unit: {(f"a{chance.integers(8)}", labels[int(unit)][1])} for unit in chance.choice(units, 60)}
    parts = assign(labels, units, Shares(new_words=new_words), seed, also)
    trained = {pair for pair, part in zip(labels, parts, strict=True) if part == "train"}
    assert all(shown <= trained for unit, shown in also.items() if parts[int(unit)] == "train")
    assert [len({pair[side] for pair in trained}) for side in (0, 1)] == [8 - 8 * new_words] * 2


def test_an_open_vocabulary_has_five_groups_and_marks_who_cannot_name_them(own_toy, clip):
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


def test_shots_are_nested_drawn_by_the_seed_and_alike_for_all_methods(toy):
    dataset = plan("compcos", toy).experiments[0].experiment.dataset
    labels = dataset.split.labels[dataset.split.rows("train")]
    one, two, other = (set(dataset.shots(*each)) for each in ((1, 0), (2, 0), (2, 1)))
    assert one < two != other and Counter(labels[list(two)]) == dict.fromkeys(labels, 2)
    assert len(dataset.shots(99, 0)) == len(dataset.shots("all", 0)) == 45
    note = "        open('seen', 'a').write(f\"{batch.x['id'].tolist()}\\n\")\n"
    source = PLUGIN.replace("import Method", "import Method, Needs").replace("self.image(x)", "self.image(x['pooled'])")
    forward = "    def forward(self, batch):\n"
    write("methods/mine.py", source.replace(forward, f"    needs = Needs(inputs=('pooled', 'id'))\n\n{forward}{note}"))
    streams = [record["stream"] for _, record in train("mine,compcos", toy, {"protocol.shots": 2}, seeds=2)]
    steps = [json.loads(line) for line in Path("seen").read_text().splitlines()]
    for chosen, own in zip((two, other), (steps[: len(steps) // 2], steps[len(steps) // 2 :]), strict=True):
        assert {key for step in own for key in step} == set(dataset.images("train").keys[list(chosen)].tolist())
    assert streams[:2] == streams[2:]
    few, whole = (plan("compcos", toy, {"protocol.shots": shots}).experiments[0].experiment for shots in (2, "all"))
    assert few.banks == whole.banks and set(few.model_spec.vocabulary.seen_counts) == {2}
    assert whole.run.identity() in plan("compcos", toy).identities() and "shots: 2" in table_rows()[0]["protocol"]
    train("compcos", toy)
    with pytest.raises(UserError, match="more images than"):
        plan("compcos", toy, {"protocol.shots": 2, "train.init_from": whole.run.identity()})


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
