"""Images with several true attributes, from the labels to the table."""

import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import czsl_bench
from czsl_bench.data.splitter import Shares, assign
from czsl_bench.errors import UserError
from czsl_bench.evaluation.metrics import auc
from czsl_bench.evaluation.summary import Summary
from support import invoke, plan, table_rows, train, write


def with_also(labels, cell="Blue; green", rows=",red,"):
    header, *lines = labels.read_text().splitlines()
    return write(labels, "\n".join([f"{header},Also", *(f"{line},{cell * (rows in line)}" for line in lines)]))


def test_several_attributes_are_evaluated_with_the_filtered_metrics(own_toy, caplog):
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


def test_repeated_rows_equal_an_also_column_and_an_empty_column_has_no_effect(toy, own_toy):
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
