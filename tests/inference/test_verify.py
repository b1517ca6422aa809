"""`verify` passes honest packs and runs, and fails each kind of edit."""

import hashlib
import json
import os
import runpy
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from czsl_bench.cli.main import cli
from czsl_bench.errors import UserError
from czsl_bench.evaluation.summary import Summary
from czsl_bench.model import checkpoints
from czsl_bench.records.formats import Record, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.result_writer import write_result
from czsl_bench.records.seed_folder import SeedFolder
from made_up_runs import IMPORTED, put_scored
from support import PLUGIN, ROOT, invoke, table_rows, train, write

RELEASED = ROOT / "tests" / "released"
LEAVES_A_TRACE = PLUGIN + "\n\nimport os\nos.environ['CZSL_TEST_RAN'] = 'yes'\nprint('imported')\n"


@pytest.fixture(scope="module")
def lab(toy, tmp_path_factory):
    """Two seeds of a plugin, a second stage that starts from them, and their rescoring in the open world."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("lab"))
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.setenv("CZSL_TEST_RAN", "no")
        write("methods/mine.py", LEAVES_A_TRACE), write("methods/second.py", PLUGIN)
        train("mine", toy, {"train.epochs": 3}, seeds=2)
        train("second", toy, {"train.init_from": "mine"}, seeds=2)
        invoke("pack", "mine", "--output", "mine.zip")
        invoke("rescore", "mine")
    return folder


@pytest.fixture
def pack(lab, monkeypatch):
    monkeypatch.setenv("CZSL_TEST_RAN", "no")
    return shutil.copy(lab / "mine.zip", "mine.zip")


def verified(*arguments):
    """The names of the checks by their status, and the whole answer."""
    result = CliRunner().invoke(cli, ["verify", *map(str, arguments), "--json"], catch_exceptions=False)
    answer, names = json.loads(result.stdout), {"passed": set(), "failed": set(), "not checked": set()}
    for check in [*answer["checks"], *(check for each in answer["experiments"] for check in each["checks"])]:
        names[check["status"]].add(check["name"])
    assert result.exit_code == bool(names["failed"]) == (not answer["passed"]), result.output
    return names, answer


def forged(pack, edit, with_checksums=True):
    """A careful forger also corrects the pack's list of checksums."""
    shutil.rmtree("forged", ignore_errors=True)
    shutil.unpack_archive(pack, "forged")
    edit(next(Path("forged").glob("*/mine-*")))
    manifest = json.loads(Path("forged/pack.json").read_bytes())
    files = {path.relative_to("forged").as_posix(): path for path in Path("forged").rglob("*") if path.is_file()}
    if with_checksums:
        del files["pack.json"]
        manifest["files"] = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    write("forged/pack.json", json.dumps(manifest))
    return shutil.make_archive("forged", "zip", "forged")


def in_record(key, change):
    def edit(folder):
        record = table = json.loads((folder / "seed-1/result.json").read_bytes())
        *parents, last = key.split("/")
        for name in parents:
            table = table[name]
        table[last] = change(table.get(last))
        write(folder / "seed-1/result.json", json.dumps(record))

    return edit


def better_scores(folder, with_digest=False):
    """Raises the true scores on test, and makes the metrics match."""
    seed = SeedFolder(folder / "seed-1")
    record, summaries = read_run(Record, seed.result), {x: Summary.load(seed.summary(x)) for x in ("val", "test")}
    summaries["test"] = replace(summaries["test"], true=summaries["test"].true + 5)
    kept = {name: value for name, value in record if name not in (*Run.model_fields, "metrics", "details", "scores")}
    new = write_result(seed, Run(**record.header()), summaries, ("abcd", "efgh"), **kept)
    assert new.metrics.test["auc@1"] > record.metrics.test["auc@1"]
    if not with_digest:
        in_record("scores", lambda _: record.scores)(folder)


def swapped_weights(folder, with_digest=False):
    model = shutil.copy(folder / "seed-0/model.safetensors", folder / "seed-1")
    if with_digest:
        in_record("weights", lambda _: checkpoints.weights_digest(checkpoints.load_model(Path(model))[0]))(folder)


def edited_source(folder):
    write(folder / "mine.py", LEAVES_A_TRACE.replace("return self.image(x)", "return 2 * self.image(x)"))


def test_an_honest_pack_passes_and_its_code_runs_only_with_data_and_consent(toy, pack):
    names, answer = verified(pack)
    assert names["not checked"] == {"split", "scores"} and answer["experiments"][0]["level"] == "metrics"
    said = invoke("verify", pack).stdout
    assert all(f"passed       {name}" in said for name in names["passed"]) and "how the weights were trained" in said
    with pytest.raises(UserError, match="--trust-source"):
        invoke("verify", pack, "--data", toy)
    assert os.environ["CZSL_TEST_RAN"] == "no"
    names, answer = verified(pack, "--data", toy, "--trust-source")
    assert not names["not checked"] and answer["passed"] and answer["experiments"][0]["level"] == "scores"


EDITS = {
    "a metric": ("metrics", in_record("metrics/test/auc@1", lambda value: value + 1)),
    "an invented metric": ("metrics", in_record("metrics/test/auc_filtered@1", lambda _: 99)),
    "the curve": ("metrics", in_record("details/curve", lambda points: [[100, 100]] * len(points))),
    "scores with matching metrics": ("metrics", better_scores),
    "removed scores": ("metrics", lambda folder: (folder / "seed-1/test.npz").unlink()),
    "damaged scores": ("metrics", lambda folder: write(folder / "seed-1/val.npz", "x")),
    "the epoch": ("epoch", in_record("epoch", lambda epoch: epoch % 3 + 1)),
    "a shortened curve": ("epoch", in_record("val_curve", lambda curve: curve[:-1])),
    "a setting": ("id", in_record("settings/train/lr", lambda rate: 2 * rate)),
    "swapped weights": ("weights", swapped_weights),
    "a dropped seed": ("seeds", lambda folder: shutil.rmtree(folder / "seed-1")),
    "a seed given twice": ("seeds", lambda x: shutil.copytree(x / "seed-0", x / "seed-1", dirs_exist_ok=True)),
    "the source": ("source", edited_source),
    "a damaged record": ("records", lambda folder: write(folder / "seed-1/result.json", "{")),
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_fails_without_data_in_a_pack_and_in_a_run(toy, pack, kind):
    check, edit = EDITS[kind]
    write("methods/mine.py", LEAVES_A_TRACE)  # the right source on this machine must not vouch for the pack's
    assert {check, "checksums"} <= verified(forged(pack, edit, with_checksums=False))[0]["failed"]
    failed = verified(forged(pack, edit), "--data", toy, "--trust-source")[0]["failed"]
    assert check in failed and "checksums" not in failed and os.environ["CZSL_TEST_RAN"] == "no"
    assert check in verified(next(Path("forged").glob("*/mine-*")))[0]["failed"]


@pytest.mark.parametrize("edit", [better_scores, swapped_weights])
def test_a_forgery_that_agrees_with_itself_fails_with_data(toy, pack, edit):
    claim = forged(pack, lambda folder: edit(folder, with_digest=True))
    assert verified(claim)[1]["passed"]
    assert verified(claim, "--data", toy, "--trust-source")[0]["failed"] == {"scores"}


def test_another_split_fails(own_toy, pack):
    write(own_toy, own_toy.read_text().replace("0.png,red,dog,train", "0.png,red,dog,test"))
    assert verified(pack, "--data", own_toy, "--trust-source")[0]["failed"] == {"split"}


def test_a_method_that_adapts_is_verified_with_a_backbone_from_a_folder(toy, clip):
    train("tomcat", toy, clip | {"train.epochs": 1})
    invoke("pack", "tomcat", "--output", "tomcat.zip")
    with pytest.raises(UserError, match="--backbone hf:FOLDER"):
        invoke("verify", "tomcat.zip", "--data", toy)
    names, answer = verified("tomcat.zip", "--data", toy, "--backbone", clip["protocol.backbone"])
    assert answer["passed"] and not names["not checked"]


def test_a_pack_of_one_chosen_seed_fails(lab):
    put_scored("theirs", 0, changes=IMPORTED), put_scored("theirs", 1, changes=IMPORTED)
    for run in (["theirs"], ["mine", "--set", f"paths.runs={lab / 'runs'}"]):
        assert "`verify` will fail it" in invoke("pack", *run, "--seed", 0, "--output", "best.zip").stderr
        assert verified("best.zip")[0]["failed"] == {"seeds"}
    assert verified("theirs")[1]["passed"]


def test_a_derived_experiment_is_packed_with_its_parent(toy, lab, pack):
    shutil.copytree(lab / "runs", "runs")
    rescored = next(row["id"] for row in table_rows() if row["rescored"])
    invoke("pack", "second", "--output", "second.zip"), invoke("pack", rescored, "second", "--output", "both.zip")
    assert "parent" in verified("second")[0]["passed"]
    shutil.rmtree("runs")
    names, answer = verified("both.zip", "--data", toy, "--trust-source")
    assert len(answer["experiments"]) == 3 and not names["failed"] | names["not checked"]
    assert len(table_rows("both.zip")) == 3 and [row["method"] for row in table_rows("second.zip")] == ["second"]
    again = json.loads(invoke("reproduce", "second.zip", "--data", toy, "--seed", 0, "--json", "--trust-source").stdout)
    assert not any(again["seeds"][0]["difference"].values())
    assert "parent" in verified(forged("second.zip", lambda x: swapped_weights(x, with_digest=True)))[0]["failed"]


def test_submissions_without_weights_are_verified_and_listed(toy, lab, pack):
    invoke("pack", "mine", "--no-weights", "--output", "sent/light.zip", "--set", f"paths.runs={lab / 'runs'}")
    assert not any(name.endswith("safetensors") for name in zipfile.ZipFile("sent/light.zip").namelist())
    assert "dark grey" in invoke("table", "sent/light.zip", "--by", "attr").stdout
    with pytest.raises(UserError, match="--no-weights"):
        invoke("predict", "sent/light.zip", toy.parent / "images/red dog/0.png")
    rebuild = runpy.run_path(str(ROOT / "leaderboards/rebuild.py"))["main"]

    def status(*arguments):
        return CliRunner().invoke(rebuild, ["--folder", "sent", *map(str, arguments)], catch_exceptions=False).exit_code

    assert status("--check") == 1 and status() == 0 and status("--check") == 0
    assert "| Verified |" in (table := Path("sent/README.md").read_text("utf-8")) and "| metrics |" in table
    assert status("--data", toy) == 0 and "| split |" in (table := Path("sent/README.md").read_text("utf-8"))
    assert status("--check") == 0 and os.environ["CZSL_TEST_RAN"] == "no"
    shutil.copy(forged(pack, edited_source), "sent")
    assert status() == 1 and Path("sent/README.md").read_text("utf-8") == table


def test_the_table_of_submissions_is_current():
    rebuild = runpy.run_path(str(ROOT / "leaderboards/rebuild.py"))["main"]
    assert CliRunner().invoke(rebuild, ["--check"], catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "format-3-sweep"])
def test_a_pack_of_each_released_format_passes_and_says_what_it_lacks(toy, name):
    shutil.copytree(RELEASED / name, ".", dirs_exist_ok=True)
    shutil.copytree("runs", "old")
    write("old/pack.json", '{"pack": 1, "czsl-bench": "0.2.0"}')
    for unfinished in Path("old").glob("*/csp-*"):
        shutil.rmtree(unfinished)
    old = shutil.make_archive("old", "zip", "old")
    assert {each["level"] for each in verified(old)[1]["experiments"]} == {"metrics" if "sweep" in name else "partial"}
    names, answer = verified(old, "--data", toy, "--trust-source")
    assert answer["passed"], answer
    assert {"checksums", "weights"} <= names["not checked"] and {"id", "epoch", "split", "scores"} <= names["passed"]
    assert {each["level"] for each in answer["experiments"]} == {"scores"}
