"""Large image embeddings are made and scored in groups, which changes no number."""

import json

import numpy as np
import pytest
import torch

from czsl_bench.launch.memory import PROCESS_BYTES, Room, estimate_memory
from czsl_bench.launch.resources import Node, ResourceRequest, with_memory
from czsl_bench.scoring import blockwise, pair_cache
from support import PLUGIN, invoke, plan, train, write

COUNTING = """
    def start_scoring(self):
        self.waiting = 0

    def embed_images(self, x):
        if not self.training:
            self.waiting += len(x)
            print("waiting", self.waiting)
        return self.image(x)

    def embed_pairs(self, pairs):
        if not self.training:
            print("pairs", len(pairs))
        return self.attrs[pairs[:, 0]] + self.objs[pairs[:, 1]]

    def score(self, images, pairs):
        self.waiting = 0
        return images @ pairs.T
"""


@pytest.fixture
def small_blocks(monkeypatch):
    for name, size in (("EMBEDDED_AT_ONCE", 2), ("IMAGE_BLOCK", 4), ("PAIR_BLOCK", 5)):
        monkeypatch.setattr(blockwise, name, size)


@pytest.mark.parametrize(("method", "world"), [("compcos", "open"), ("canet", "closed")])
def test_groups_give_the_very_same_summaries_and_predictions(toy, method, world, small_blocks, monkeypatch):
    found = []
    for group_bytes, pair_bytes in ((10**9, 0), (1, 10**9), (1, 8000)):
        monkeypatch.setattr(blockwise, "GROUP_BYTES", group_bytes)
        monkeypatch.setattr(pair_cache, "MOST_BYTES", pair_bytes)
        runs = f"runs{len(found)}"
        ((folder, record),) = train(method, toy, {"protocol.world": world, "paths.runs": runs, "train.epochs": 1})
        images = toy.parent / "images" / "red dog"
        predicted = invoke("predict", method, images, "--json", "--set", f"paths.runs={runs}").stdout
        summaries = [dict(np.load(folder.summary(split))) for split in ("val", "test")]
        found.append([record["metrics"], record["option"], summaries, json.loads(predicted)])
    np.testing.assert_equal(found[1:], [found[0]] * 2)


def test_one_group_is_held_at_a_time_and_pairs_are_embedded_once(toy, small_blocks, monkeypatch, capsys):
    write("methods/counting.py", PLUGIN + COUNTING)
    most_waiting, pairs = [], []
    for group_bytes in (10**9, 8 * 16 * 4):
        monkeypatch.setattr(blockwise, "GROUP_BYTES", group_bytes)
        train("counting", toy, {"paths.runs": f"runs{group_bytes}", "train.epochs": 1})
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        most_waiting.append(max(int(number) for kind, number in lines if kind == "waiting"))
        pairs.append(sum(int(number) for kind, number in lines if kind == "pairs"))
    assert most_waiting == [22, 8] and pairs[0] == pairs[1]


@pytest.mark.parametrize(("memories", "group"), [(1, 512), (2, 256)])
def test_a_group_of_troikas_or_mscis_size_stays_under_half_a_gigabyte(memories, group):
    assert blockwise.group_size(memories * 257 * 768 * 4, torch.device("cpu")) == group


def test_what_scoring_holds_is_reserved_on_the_host_even_beside_a_gpu(toy):
    wide = "\n    def embed_images(self, x):\n        return self.image(x).repeat(1, 25_000)\n"
    narrow_step = PLUGIN.replace("self.embed_images(batch.x)", "self.image(batch.x)")
    write("methods/wide.py", narrow_step + wide)
    spec = plan("wide", toy).experiments[0].experiment.model_spec
    estimate = estimate_memory(spec, 1, Room(1e12), scored_images=13_000)
    assert estimate.embeddings == 2 * 256 * 1_600_000 + 16 * 64 and estimate.memory > estimate.embeddings
    request = with_memory(ResourceRequest(1, 1, 1, 0), estimate, [Node(64, 4, 8e9, 24e9)], "")
    assert request.memory == PROCESS_BYTES + estimate.embeddings
