"""The meta device shows each way in which a line can wait for a GPU."""

import pytest

from czsl_bench.config.precedence import UserSettings
from czsl_bench.plugins import registry
from host_reads import COPY, READ, SHAPE, host_reads
from support import PLUGIN, toy_tasks, write

LINES = {
    "x.sum().item()": READ,
    "1 if (x > 0).all() else 2": READ,
    "x.tolist()": READ,
    "x.detach().cpu().numpy()": READ,
    "torch.equal(x, x)": READ,
    "torch.linalg.solve(x[:3, :3], x[:3])": READ,
    "F.one_hot(rows)": READ,
    "x[x[:, 0] > 0]": SHAPE,
    "rows.unique(return_inverse=True)": SHAPE,
    "rows.nonzero()": SHAPE,
    "rows.bincount()": SHAPE,
    "x.repeat_interleave(rows, dim=0)": SHAPE,
    "x.clone()[rows > 0] = x": SHAPE,
    "x.new_tensor([1, 2])": COPY,
    "torch.tensor(2.0, device=x.device)": COPY,
    "torch.ones(3).to(x.device)": COPY,
    "x[torch.arange(2)]": COPY,
    "x[:, [0, 1]]": COPY,
    "x[rows] * torch.tensor(2.0)": None,
    "F.one_hot(rows, 9)": None,
    "x.repeat_interleave(2, dim=0)": None,
    "x.clone()[rows > 0] = 0": None,
    "torch.linalg.solve_ex(x[:3, :3], x[:3])": None,
    "torch.as_tensor(x)": None,
    "torch.ones(3).sum().item()": None,
}


def waits_of(source):
    lines = source.splitlines()
    task = toy_tasks(registry.method_entries(str(write("mine.py", source)))[0], UserSettings.load())[0]
    return {lines[wait.line - 1].strip(): wait.cause for wait in host_reads(task)}


def test_every_line_that_waits_is_listed_and_no_other():
    body = "".join(f"        {line}\n" for line in ["x, rows = batch.x, batch.pair", *LINES])
    found = waits_of(PLUGIN.replace("        scores =", body + "        scores ="))
    assert found == {line: cause for line, cause in LINES.items() if cause}


@pytest.mark.parametrize(
    ("hook", "waits"),
    [
        ("score(self, images, pairs):\n        return images @ pairs.T / float(pairs.max())", True),
        ("apply_option(self, scores, pairs, option):\n        return scores - float(scores.max())", True),
        ("start_epoch(self, epoch):\n        float(self.attrs.max())", False),
        ("start_scoring(self):\n        float(self.attrs.max())", False),
    ],
)
def test_only_steps_and_blocks_must_not_wait(hook, waits):
    options = "    def options(self):\n        return [float(self.objs.max())]\n"
    plain = "    def apply_option(self, scores, pairs, option):\n        return scores\n"
    found = waits_of(f"{PLUGIN}{options}{plain}    def {hook}\n")
    assert found == ({hook.splitlines()[1].strip(): READ} if waits else {})


def test_a_loop_that_waits_for_a_value_ends():
    loop = "while self.attrs.any(): pass"
    assert waits_of(PLUGIN.replace("        scores =", f"        {loop}\n        scores =")) == {loop: READ}
