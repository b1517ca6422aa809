"""Training on a few images of each pair."""

import json
from collections import Counter
from pathlib import Path

import pytest

from czsl_bench.errors import UserError
from support import PLUGIN, plan, table_rows, train, write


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
