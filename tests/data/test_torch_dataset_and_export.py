"""A dataset for a training loop of one's own: as a torch Dataset, and exported in the standard layout."""

import json
import pickle
import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import czsl_bench
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.training.trainer import Trainer
from support import PLUGIN, TOY, banked, invoke, train, write

PROTOCOL = {key: value for key, value in TOY.items() if key.startswith("protocol.")}
READS_PIXELS = "from czsl_bench.api import Needs\n" + PLUGIN + "\n    needs = Needs(inputs=('pixels',))\n"


@pytest.mark.parametrize(
    "settings",
    [{}, {"protocol.views": "fresh", "protocol.shots": 2}, {"protocol.views": 0}, {"protocol.augment": "mild"}],
)
def test_the_torch_dataset_gives_the_views_and_labels_that_a_method_gets(toy, settings):
    write("methods/mine.py", READS_PIXELS)
    experiment, _ = banked("mine", toy, settings)
    with Trainer(experiment, 3, Rank(TrialResources())) as trainer:
        ((expected, _),) = trainer.loader.batches(trainer.sampler.in_order(1), [slice(None)])
    dataset = czsl_bench.dataset(toy, "train", settings=PROTOCOL | settings, seed=3, transform=torch.clone)
    loader = DataLoader(dataset, batch_size=100, num_workers=1, persistent_workers=True)
    list(loader), loader.dataset.set_epoch(1)
    (batch,) = loader
    assert torch.equal(batch.image.permute(0, 2, 3, 1), expected.x["pixels"])
    assert all(torch.equal(getattr(batch, name), getattr(expected, name)) for name in ("attr", "obj", "pair"))
    states = torch.get_rng_state(), random.getstate()
    assert torch.equal(dataset[0].image, pickle.loads(pickle.dumps(dataset))[0].image)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


@pytest.mark.parametrize(("world", "candidates"), [("closed", 14), ("open", 16)])
def test_val_has_its_candidates_with_the_seen_ones_first(toy, world, candidates):
    val = czsl_bench.dataset(toy, "val", settings=PROTOCOL | {"protocol.world": world})
    assert val.seen.tolist() == [True] * 12 + [False] * (candidates - 12) and len(val) == 22
    for sample, image in zip(val, val.images, strict=True):
        pair = val.attrs[sample.attr], val.objs[sample.obj]
        assert pair == val.pair_names[sample.pair] and " ".join(pair) == Path(image).parent.name
        assert sample.image.shape == (3, 32, 32) and -2.2 < sample.image.min() < 0
    with pytest.raises(czsl_bench.UserError, match="split must be 'train', 'val' or 'test', not 'dev'"):
        czsl_bench.dataset(toy, "dev")


def test_an_exported_dataset_verifies_alike_and_trains_to_the_same_results(own_toy):
    write(own_toy.with_name("aliases.csv"), "name,words\ndark grey,grey\n")
    exported = invoke("data", "export", own_toy, "--output", "out/copy")
    assert "split at the +" in exported.output
    before, after = (json.loads(invoke("data", "verify", each, "--json").stdout) for each in (own_toy, "out/copy"))
    assert (before["counts"], before["fingerprint"]) == (after["counts"], after["fingerprint"])
    results = [
        train("compcos", each, {"paths.runs": f"runs{at}"})[0][1] for at, each in enumerate((own_toy, "out/copy"))
    ]
    assert results[0]["weights"] == results[1]["weights"] and results[0]["metrics"] == results[1]["metrics"]
    with pytest.raises(czsl_bench.UserError, match="already exists"):
        invoke("data", "export", own_toy, "--output", "out/copy")


def test_an_export_suits_the_released_scripts_and_warns_of_what_it_lacks(own_toy):
    header, *lines = own_toy.read_text().replace(",dark grey,", ",grey,").splitlines()
    lines = [line + (",blue" if line.endswith(",red,dog,val") else ",") for line in lines]
    write(own_toy, "\n".join([f"{header},also", *lines]))
    assert "other true attributes of 1 image are left out" in invoke("data", "export", own_toy, "--output", "o").output
    rows = torch.load("o/metadata_compositional-split-natural.t7", weights_only=True)
    pairs = [line.split() for line in Path("o/compositional-split-natural/train_pairs.txt").read_text().splitlines()]
    assert all(Path("o/images", row["image"]).is_file() for row in rows) and len(rows) == len(lines)
    assert {(row["attr"], row["obj"]) for row in rows if row["set"] == "train"} == set(map(tuple, pairs))
