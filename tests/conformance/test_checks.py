"""`check` finds each kind of fault."""

import itertools
import re
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from czsl_bench.cli.main import cli
from czsl_bench.config.precedence import UserSettings
from czsl_bench.conformance import checks
from czsl_bench.errors import UserError
from czsl_bench.launch.isolation.global_state import global_settings
from czsl_bench.plugins import registry
from support import PLUGIN, check_faults, train, wait_for, write


@pytest.mark.parametrize(
    ("old", "new", "check", "advice"),
    [
        ("return self.image(x)", "return self.image(x)[1:]", "shapes", "a row for each"),
        ("return self.image(x)", "return self.imgae(x)", "shapes", 'mine.py", line 16'),
        ("batch.pair)}", "batch.pair) / 0}", "finite losses", "'ce'"),
        ("batch.pair)}", "batch.pair, reduction='none')}", "finite losses", "take its mean"),
        (
            "self.image = ",
            "self.spare = nn.Linear(1, 1); self.image = ",
            "every parameter gets a gradient",
            "spare.weight",
        ),
        ("entropy(scores", "entropy(-scores", "overfits one batch", "signs"),
        ("self.image(x)", "self.image(x - x.mean(0))", "scores do not depend on batch, block or order", "other images"),
        (
            "self.image(x)",
            "F.dropout(self.image(x), 0.1)",
            "scores do not depend on batch, block or order",
            "self.training",
        ),
        (
            "self.objs[pairs[:, 1]]",
            "self.objs[pairs[:, 1]] / len(pairs)",
            "scores do not depend on batch, block or order",
            "other pairs",
        ),
        (
            "nn.Parameter(torch.randn(len(task.objs), 16) / 10)",
            "torch.randn(len(task.objs), 16)",
            "a checkpoint restores the scores",
            "buffer",
        ),
        (
            "16) / 10",
            "16) * __import__('random').SystemRandom().random()",
            "one seed gives the same scores twice",
            "batch.uniform",
        ),
    ],
)
def test_check_finds_each_kind_of_fault(old, new, check, advice):
    write("methods/mine.py", PLUGIN.replace(old, new))
    assert advice in check_faults("mine")[check]


EDITS, GLOBALS = "does not modify its input tensors", "does not change torch's global settings"
HOOKS = """
    def start_epoch(self, epoch):
        return None

    def score(self, images, pairs):
        return images @ pairs.T

    def options(self):
        return [1.0]

    def apply_option(self, scores, pairs, option):
        return scores + option
"""


def with_line(hook, line):
    """The plugin with one more line, at the start of a hook or at the end of the file."""
    if hook == "its import":
        return write("methods/mine.py", f"{PLUGIN}{HOOKS}{line}\n")
    source = re.sub(rf"(def {hook}\(.*\n)", lambda start: f"{start[0]}        {line}\n", PLUGIN + HOOKS)
    return write("methods/mine.py", source)


def side_effects_found():
    results = checks.check(registry.method_entries("mine")[0], UserSettings.load())
    return {result.name: result.fault for result in itertools.islice(results, 2) if result.fault}


@pytest.mark.parametrize(
    ("hook", "line", "check", "named"),
    [
        ("forward", "batch.x.relu_()", EDITS, "`batch` of forward"),  # it changes no value of the toy's
        ("embed_images", "x.numpy()[0] += 1", EDITS, "`x` of embed_images"),
        ("embed_pairs", "pairs.data[:, 0] = 0", EDITS, "`pairs` of embed_pairs"),
        ("score", "images *= 20", EDITS, "`images` of score"),
        ("apply_option", "scores[:, 0] = -1", EDITS, "`scores` of apply_option"),
        ("its import", "torch.set_float32_matmul_precision('medium')", GLOBALS, "matmul_precision in its import"),
        ("__init__", "torch.set_default_dtype(torch.float64)", GLOBALS, "set_default_dtype in __init__"),
        ("__init__", "torch.manual_seed(0)", GLOBALS, "manual_seed in __init__"),
        ("start_epoch", "torch.backends.cudnn.benchmark = epoch > 0", GLOBALS, "cudnn.benchmark in start_epoch"),
    ],
)
def test_check_names_the_hook_of_a_side_effect_and_undoes_it(hook, line, check, named):
    with_line(hook, line)
    before = global_settings()
    ((found, fault),) = side_effects_found().items()
    what, _, where = named.replace(" in ", " of ").partition(" of ")
    assert found == check and what in fault and fault.lower().startswith(where)
    assert global_settings() == before


@pytest.mark.parametrize(
    ("hook", "line"),
    [
        ("its import", "torch.manual_seed(0)"),
        ("score", "images = images * 2; images += 1"),
        ("forward", "with torch.no_grad(), torch.autocast('cpu'):\n            self.image(batch.x)"),
        ("__init__", "with torch.random.fork_rng():\n            torch.manual_seed(0)"),
    ],
)
def test_what_stays_inside_a_call_is_no_side_effect(hook, line):
    with_line(hook, line)
    assert side_effects_found() == {}


def run_check(*arguments):
    result = CliRunner().invoke(cli, ["check", "mine", *arguments], catch_exceptions=False)
    return result.exit_code, result.stdout


@pytest.mark.parametrize(
    ("hook", "line", "cause"),
    [
        ("forward", "__import__('ctypes').string_at(0)", "string_at(0)"),
        ("its import", "__import__('os')._exit(0)", "exit status 0"),
        ("its import", "__import__('os').kill(__import__('os').getpid(), 9)", "SIGKILL"),
        ("start_epoch", "raise SystemExit(0)", "instead of exiting"),
    ],
)
def test_check_outlives_a_method_that_ends_its_process(hook, line, cause):
    with_line(hook, line)
    status, output = run_check()
    assert status == 1 and cause in output.partition("FAIL  does not hang, crash or exit")[2]


def test_check_stops_a_method_that_hangs_and_what_it_started():
    start = "print(__import__('subprocess').Popen(['sleep', '600']).pid, file=open('pid', 'w'), flush=True)"
    with_line("its import", f"{start}\nwhile True: __import__('time').sleep(9)")
    status, output = run_check("--stall-timeout", "2")
    assert status == 1 and "while True" in output and "no progress for 2 s" in output
    started = int(Path("pid").read_text())
    wait_for(lambda: not psutil.pid_exists(started) or psutil.Process(started).status() == "zombie", 10)


def test_a_sound_method_passes_and_a_wrong_setting_is_the_users_error():
    write("methods/mine.py", PLUGIN)
    status, output = run_check()
    assert status == 0 and [line[:2] for line in output.splitlines()] == ["ok"] * 10
    with pytest.raises(UserError, match=r"method\.scale"):
        run_check("--set", "method.scale=2")


OWN_STEP = """
    def own_optimizers(self, lr):
        return {"image": torch.optim.Adam(self.image.parameters(), lr)}

    def own_step(self, batch, update):
        update(self(batch))
        update(self(batch), "image")
        self.log("norm", self.attrs.norm())

    def after_step(self):
        self.attrs.clamp_(-5, 5)
"""


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("", "", None),
        ('update(self(batch), "image")', "", "No gradient reaches image.weight"),
        ("clamp_(-5, 5)", "div_(0)", "NaN or infinite"),
    ],
)
def test_check_trains_a_method_through_its_own_step(old, new, advice):
    write("methods/mine.py", PLUGIN + OWN_STEP.replace(old, new))
    faults = check_faults("mine")
    assert advice in " ".join(faults.values()) if advice else faults == {}


@pytest.mark.parametrize(
    ("setting", "condition", "named"),
    [
        ("extra: bool = False", "self.config.extra", "method.extra = true"),
        ("extra: float = 0.0", "self.config.extra > 0", "method.extra = 0.5"),
        ("extra: typing.Literal['a', 'b'] = 'a'", "self.config.extra == 'b'", 'method.extra = "b"'),
    ],
)
def test_a_parameter_that_a_switch_leaves_unused_is_only_a_warning(setting, condition, named, toy):
    source = PLUGIN.replace("self.image = ", "self.spare = nn.Linear(16, 16); self.image = ")
    source = source.replace(
        "return self.image(x)", f"return self.spare(self.image(x)) if {condition} else self.image(x)"
    )
    write("methods/mine.py", f"import typing\n{source}\n    class Config(Method.Config):\n        {setting}\n")
    results = list(checks.check(registry.method_entries("mine")[0], UserSettings.load()))
    (warning,) = [result.warning for result in results if result.warning]
    assert not any(result.fault for result in results) and "spare.weight" in warning and named in warning
    if "bool" in setting:
        assert "metrics" in train("mine", toy, processes=2)[0][1]


@pytest.mark.parametrize(("mean", "passes"), [("gaps[found].mean()", False), ("masked_mean(gaps, found)", True)])
def test_a_loss_over_partners_must_be_finite_when_no_image_has_one(mean, passes):
    source = PLUGIN.replace("import Method", "import Method, Needs\nfrom czsl_bench.layers import masked_mean")
    source = source.replace("(Method):\n", "(Method):\n    needs = Needs(partners=True)\n\n")
    losses = f"""found = batch.same_attr.found
        gaps = self.image(batch.x - batch.same_attr.x).square().mean(1) / 100
        return {{"partner": {mean}, "ce"\
"""
    write("methods/mine.py", source.replace('return {"ce"', losses))
    assert list(check_faults("mine")) == ([] if passes else ["finite losses"])
