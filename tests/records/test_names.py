"""Names point to experiments: a method's name, a variant, and what --name gives."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from czsl_bench.cli.main import cli
from czsl_bench.errors import UserError
from czsl_bench.records.experiment_names import Pointer, move_names, read_names
from czsl_bench.records.run_argument import select
from czsl_bench.records.scanning import scan
from czsl_bench.sweeps.naming import write_names
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.runner import announce
from czsl_bench.sweeps.suites import make_sweep_spec
from made_up_runs import put, put_scored, rows
from support import PLUGIN, TOY, invoke, write

RUNS = Path("runs")


@pytest.fixture(autouse=True)
def toy_defaults():
    write("bench.toml", "".join(f"{key} = {json.dumps(value)}\n" for key, value in TOY.items()))


def started(methods, toy, settings=None, **options):
    """Plans and names experiments as `run` does, but trains nothing. Returns their ids."""
    plan = Plan(make_sweep_spec(methods.split(","), [str(toy)], settings or {}, 1, **options))
    for planned in plan.experiments:
        planned.has_been_probed = True
        announce(plan, planned)
    write_names(plan)
    return [planned.experiment.run.identity() for planned in plan.asked_for]


def meaning(name):
    return select(RUNS, name, None, None).result.identity


def point(name, record):
    move_names(RUNS, [Pointer(name=name, method=record.method, dataset=record.dataset, ids=[record.identity()])], [])


def test_a_bare_name_means_the_last_run_at_its_defaults(toy):
    write("methods/mine.py", PLUGIN)
    (old,) = started("mine", toy)
    write("methods/mine.py", PLUGIN.replace("16", "8"))
    (new,) = started("mine", toy, {"paths.runs": "runs", "methods.compcos.train.lr": 0.5})
    started("mine", toy, {"train.lr": 0.5})
    started("mine", toy, grid={"train.lr": [0.1, 0.2]})
    started("mine", toy, suite=write("suite.toml", "[variants.quick]\ntrain.lr = 0.3\n"))
    assert meaning("mine") == meaning("methods/mine.py") == new != old
    write("methods/mine.py", PLUGIN)
    assert started("mine", toy) == [meaning("mine")] == [old]


def test_a_variant_names_an_experiment_that_it_repeats(toy):
    (plain,) = started("compcos", toy)
    suite = write("suite.toml", "[variants]\nusual = {}\nslim.method.hidden = 8\nnarrow.method.hidden = 8\n")
    _, slim, _ = started("compcos", toy, suite=suite)
    assert [meaning(name) for name in ("usual", "slim", "narrow", "compcos (slim)")] == [plain, slim, slim, slim]
    write(suite, "[variants]\nnarrow.method.hidden = 4\n")
    assert started("compcos", toy, suite=suite) == [meaning("narrow")] != [slim]


def test_a_variant_may_be_for_some_methods_and_have_its_own_grid(toy):
    text = """methods = ["compcos", "tmn"]
        [variants]
        full = {only = "compcos"}
        scored = {only = "compcos", train = {epochs = 0, init_from = "compcos"}, grid.train.lr = [0.1, 0.2]}"""
    plan = Plan(make_sweep_spec([], [str(toy)], {}, 1, suite=write("suite.toml", text)))
    full, *scored, other = plan.experiments
    assert (other.entry.name, other.experiment.run.variant) == ("tmn", None)
    assert scored and all(planned.parent is full for planned in scored)
    with pytest.raises(UserError, match=r"'compcoss'.*Did you mean 'compcos'"):
        make_sweep_spec([], [str(toy)], {}, suite=write("suite.toml", text.replace('= "compcos"}', '= "compcoss"}')))


def test_looking_writes_no_name(toy):
    invoke("run", "--method", "compcos", "--dataset", toy, "--dry-run")
    invoke("status", "--method", "compcos", "--dataset", toy)
    assert not RUNS.exists()


def test_train_names_its_experiment_and_a_second_stage_follows_the_name(toy):
    train = ("train", "--method", "compcos", "--dataset", toy)
    invoke(*train)
    invoke(*train, "--set", "train.lr=0.01", "--name", "../50% fast_one")
    assert len({meaning("compcos"), meaning("../50% fast_one")}) == 2
    assert "../50% fast_one" in invoke("status").stdout and sorted(path.name for path in RUNS.glob("*/")) == ["toy"]
    for parent in ("compcos", "../50% fast_one"):
        suite = write("suite.toml", f'[settings]\ntrain.init_from = "{parent}"\ntrain.epochs = 0\n')
        (child,), (again,) = (started("compcos", toy, suite=suite) for _ in range(2))
        assert child == again and select(RUNS, child, None, None).result.run.parent.id == meaning(parent)


@pytest.mark.parametrize("name", ["oadis", "ALL", "", "a,b", "x.zip", "x@val", "0123456789ab", "two\nlines"])
def test_a_name_that_could_not_be_used_is_refused(toy, name):
    with pytest.raises(UserError, match="--name cannot be"):
        started("compcos", toy, name=name)


def test_a_name_is_for_one_experiment(toy):
    with pytest.raises(UserError, match="one experiment for each method"):
        started("compcos", toy, name="wide", grid={"train.lr": [0.1, 0.2]})


def test_compare_follows_the_name_and_says_where_val_placed_it():
    for seed in range(2):
        put_scored("other", seed)
        default = put_scored("mine", seed, 1.0, {"settings/train/lr": 0.1})
        put_scored("mine", seed, 2.0, {"settings/train/lr": 0.2})

    def compared(name):
        return json.loads(invoke("compare", name, "other", "--json").stdout)[0]

    assert compared("mine")["first"] == "mine (train.lr=0.2)"  # as in a folder of an earlier release
    point("mine", default)
    assert compared("mine")["first"] == "mine (train.lr=0.1)" and "in place 2 on val" in compared("mine")["verdict"]
    assert compared("mine@val")["first"] == "mine (train.lr=0.2)" and meaning("mine@val") != default.identity()
    assert [len(rows("--method", name)) for name in ("mine", "mine@val")] == [2, 1]
    put("mine", 0, changes={"settings/train/lr": 0.3, "error": "It broke."})
    point("mine", next(result.run for result in scan(RUNS).experiments if result.failed))
    with pytest.raises(UserError, match="has no finished seed"):
        compared("mine")


def test_candidates_are_listed_newest_first():
    for day in (2, 3, 1):
        put("mine", 0, changes={"settings/train/lr": day, "times/finished": f"2026-05-0{day}T10:00:00+00:00"})
    with pytest.raises(UserError) as refusal:
        meaning("mine")
    assert re.findall(r"2026-05-0(\d) 10:00 UTC.*train.lr=(\d)", str(refusal.value)) == [(day, day) for day in "321"]


def test_remove_shows_what_a_name_means_and_never_takes_it_for_a_path():
    kept, named = (put_scored("mine", 0, changes={"settings/train/lr": rate}) for rate in (0.1, 0.2))
    point("mine", named), point("runs", named)
    with pytest.raises(UserError, match=f"nothing was removed.*{named.identity()}"):
        invoke("remove", "mine", "--yes")
    asked = CliRunner().invoke(cli, ["remove", "mine"], input="y\n")
    assert re.search(rf"'mine' means {named.identity()}.*train.lr=0.2", asked.stderr)
    with pytest.raises(UserError, match="no run 'runs' any more"):
        invoke("remove", "runs", "--yes")
    assert meaning("mine") == kept.identity()


def test_commands_that_write_at_once_lose_no_name():
    pointers = [Pointer(name=f"name-{number}", method="m", dataset="d", ids=["0"]) for number in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda pointer: move_names(RUNS, [pointer], []), pointers))
    assert sorted(read_names(RUNS).pointers, key=pointers.index) == pointers


def test_a_damaged_names_file_is_never_guessed_at_or_replaced():
    record = put_scored("mine", 0)
    write("runs/names.json", "{")
    for use in (lambda: meaning("mine"), lambda: point("mine", record)):
        with pytest.raises(UserError, match=r"names\.json is damaged"):
            use()
