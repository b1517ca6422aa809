"""What can be done with a finished run."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from czsl_bench.config.settings import Paths
from czsl_bench.data.images import read_image
from czsl_bench.errors import UserError
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.features.crops import Framing, centre_view
from czsl_bench.inference.method_pictures import draw_pictures
from czsl_bench.inference.restore import RestoreOptions, TrainedRun
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run
from support import PLUGIN, invoke, table_rows, toy_rows, train, write


def test_predict_gives_the_runs_own_scores(own_toy):
    train("compcos", own_toy, {"protocol.world": "open", "method.thresholds": 0})
    invoke("export", "compcos", "--output", "test.npz")
    file = np.load("test.npz")
    shutil.copy(own_toy.parent / file["images"][0], "new.png")
    shutil.rmtree(own_toy.parent)
    (found,) = json.loads(invoke("predict", "compcos", "new.png", "--bias", 0.1, "--json").stdout)
    scores = file["scores"][0] + 0.1 * ~file["seen"]
    best = np.argsort(-scores)[:3]
    assert [[pair["attr"], pair["obj"]] for pair in found["pairs"]] == file["pairs"][best].tolist()
    assert [pair["score"] for pair in found["pairs"]] == pytest.approx(scores[best], abs=2e-3)


def test_rescoring_equals_judging_the_same_weights_in_that_world(toy):
    settings = {"train.eval_every": 2}  # one checkpoint to choose from, and this method trains alike in both worlds
    ((_, opened),) = train("labelembed-plus", toy, {**settings, "protocol.world": "open", "paths.runs": "open"})
    train("labelembed-plus,graphemb", toy, settings)
    for method in ("labelembed-plus", "graphemb", "graphemb"):
        invoke("rescore", method)
    rescored = {row["method"]: row for row in table_rows() if row["rescored"]}
    assert len(table_rows()) == 4 and rescored["graphemb"]["heldout_names"]
    assert {key: rescored["labelembed-plus"][f"test_{key}"] for key in opened["metrics"]["test"]} == opened["metrics"][
        "test"
    ]


def test_the_option_is_chosen_on_val(toy):
    options = (
        "    def options(self):\n        return [-1.0, 1.0, 0.0]\n\n    def apply_option(self, scores, pairs, "
        "option):\n"
    )
    upside_down = "    def score(self, images, pairs):\n        return -images @ pairs.T\n"
    write("methods/flip.py", f"{PLUGIN}\n{upside_down}\n{options}        return scores * option\n")
    write("methods/plain.py", PLUGIN)
    (_, flip), (_, plain) = train("flip,plain", toy, {"train.epochs": 10, "train.eval_every": 10, "train.lr": 0.03})
    assert (flip["option"], flip["metrics"]) == (-1, plain["metrics"])


def test_other_code_or_another_dataset_is_not_used(own_toy):
    write("methods/mine.py", PLUGIN)
    train("mine", own_toy)
    write("old/mine.py", PLUGIN), write("methods/mine.py", PLUGIN + "EDITED = 1")
    with pytest.raises(UserError, match="not the code that this run had"):
        invoke("rescore", "mine", "--method-file", "methods/mine.py")
    write(own_toy, own_toy.read_text().rsplit("images", 1)[0])
    with pytest.raises(UserError, match="not the split"):
        invoke("rescore", "mine", "--method-file", "old/mine.py")


PICTURES = """
    needs = Needs(partners=True)

    def pictures(self, batch):
        weights = (10.0 * batch.same_obj.attr + batch.same_obj.obj)[:, None, None].expand(-1, 2, 3)
        pairs = torch.stack([batch.attr, batch.obj], 1)
        return [Heatmap("its label", "same_obj", weights), Retrieval("itself", pairs, self.embed_images(batch.x))]
"""


def test_inspect_lays_each_map_over_its_own_image_and_finds_the_nearest(toy):
    write("methods/drawn.py", f"from czsl_bench.api import Heatmap, Needs, Retrieval\n{PLUGIN}{PICTURES}")
    ((folder, _),) = train("drawn", toy, {"train.epochs": 10, "train.lr": 0.03})
    trained = TrainedRun(folder, read_run(Record, folder.result), RestoreOptions(), Workspace(Paths()))
    with trained.evaluator(lambda *_: None) as evaluator:
        grid, split = np.reshape(draw_pictures(evaluator, 3, 0).axes, (3, 5)), evaluator.experiment.dataset.split
    shown = {
        centre_view(read_image(toy.parent / image), Framing.imagenet(32)).tobytes(): (attr, obj, part)
        for image, attr, obj, part, *_ in toy_rows()
    }
    for heatmap, *neighbours in grid:
        photo, weights = (np.asarray(image.get_array()) for image in heatmap.images)
        attr, obj, part = shown[photo.tobytes()]
        assert (heatmap.get_title(), heatmap.get_xlabel(), part) == ("same obj: its label", f"{attr} {obj}", "train")
        assert weights.tolist() == [[10 * split.attrs.index(attr) + split.objs.index(obj)] * 3] * 2
        for axes in neighbours:
            *pair, part = shown[np.asarray(axes.images[0].get_array()).tobytes()]
            wanted = " ".join(axes.get_title().split()).removeprefix("near itself ")
            assert (axes.get_xlabel(), part, wanted.endswith(obj)) == (" ".join(pair), "val", True)
            assert axes.xaxis.label.get_color() == ("green" if wanted == " ".join(pair) else "firebrick")
    assert any(axes.xaxis.label.get_color() == "green" for axes in grid[:, 1])


def test_inspect_draws_oadis_affinities(toy):
    train("oadis,compcos", toy)
    invoke("inspect", "oadis", "--count", 2, "--output", "inspect.svg")
    text = " ".join(ElementTree.parse("inspect.svg").getroot().itertext())
    assert [" ".join(text.split()).count(title) for title in ("shared attribute", "other object", "near")] == [4, 2, 8]
    with pytest.raises(UserError, match="offers no pictures"):
        invoke("inspect", "compcos")
