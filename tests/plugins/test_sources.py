"""The code that was hashed is the code that runs: a method's folder, its package, and the files that it reads."""

import json
import linecache
import pickle
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from czsl_bench.cli.main import cli
from czsl_bench.errors import UserError
from czsl_bench.experiments.job import Job
from czsl_bench.files import digest
from czsl_bench.launch.jobs import run_seed
from czsl_bench.plugins import importer, registry, snapshot
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.plugins.syntax import syntax_digest
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.runner import announce
from czsl_bench.training.trainer import Trainer
from czsl_methods.tmn import TMN
from support import PLUGIN, Interrupt, banked, invoke, plan, table_rows, train, write
from tiny_models import tiny_clip

ONE_EPOCH = {"train.epochs": 1}
IMPORTS = "import json, sys\nfrom pathlib import Path\nimport numpy, safetensors.torch\nHERE = Path(__file__).parent\n"


def reporting(value, head=""):
    """A method whose record shows what `value` was while it trained."""
    return IMPORTS + head + "\n" + PLUGIN.replace('{"ce": F', f'{{"value": 0 * scores.sum() + {value}, "ce": F')


def planned(method, toy):
    """As `run` leaves it just before its workers start."""
    whole = plan(method, toy, ONE_EPOCH, seeds=2)
    fill_banks(whole.workspace, [item.experiment for item in whole.experiments], lambda *_: None)
    for item in whole.experiments:
        item.has_been_probed = True  # these tests are of the method's files, and a probe would take time
        announce(whole, item)
    return whole.experiments[0]


def as_a_new_process():
    if importer._current:
        importer._current._deactivate()
    for each in importer._importers.values():
        each._withdraw()
    importer._importers.clear()
    importer._current = None


def worker(item, seed=0):
    """The value that the seed trained with, or its error."""
    as_a_new_process()
    outcome = run_seed(Job(pickle.loads(pickle.dumps(item.experiment)), seed, item.folders[seed]), TrialResources())
    return outcome.get("error") or json.loads(item.folders[seed].result.read_text())["val_curve"][0]["losses"]["value"]


def identity(item):
    return item.experiment.run.identity()


def install(monkeypatch, target="their_lab.mine"):
    write("site/lab-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lab\nVersion: 1\n")
    write("site/lab-1.dist-info/entry_points.txt", f"[czsl_bench.methods]\nmine = {target}\n")
    monkeypatch.syspath_prepend(Path("site").absolute())


@pytest.fixture(autouse=True)
def no_modules_are_left(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python takes two edits within a second for one
    as_a_new_process()
    yield
    as_a_new_process()


def save(path, value):
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".npy"):
        np.save(path, value)
    else:
        write(path, f"VALUE = {value}" if path.endswith(".py") else str(value))


@pytest.mark.parametrize(
    ("file", "value", "head"),
    [
        ("methods/scale.json", 'json.loads((HERE / "scale.json").read_text())', ""),
        ("weights/x.npy", "X", 'X = float(numpy.load("weights/x.npy"))'),
        (".hidden/a.txt", "int(open('.hidden/a.txt').read())", ""),
        ("lib/helper.py", "helper.VALUE", 'sys.path.insert(0, str(HERE.parent / "lib"))\nimport helper'),
    ],
)
def test_a_seed_whose_undeclared_file_has_changed_is_not_done(toy, file, value, head):
    write("methods/mine.py", reporting(value, head))
    save(file, 1)
    first = planned("mine", toy)
    assert worker(first) == 1 and planned("mine", toy).pending() == [1]
    save(file, 2)
    with pytest.raises(UserError, match=rf"(?s){Path(file).name}, which has changed .* a Path in the method's Config"):
        planned("mine", toy)
    save(file, 1)
    as_a_new_process()
    assert (identity(again := planned("mine", toy)), again.pending()) == (identity(first), [1])


def test_seeds_whose_undeclared_reads_differ_are_never_averaged(toy):
    write("methods/mine.py", reporting('int(open("side.txt").read())')), write("side.txt", "1")
    item = planned("mine", toy)
    assert worker(item) == 1
    write("side.txt", "2")
    assert worker(item, 1) == 2
    first, second = sorted(table_rows(), key=lambda row: row["seeds"])
    assert (first["seeds"], second["seeds"]) == ([0], [1]) and first["name"] != second["name"]
    assert "./side.txt" in first["name"]


def test_a_seed_does_not_resume_on_other_reads(toy):
    write("methods/mine.py", reporting('int(open("side.txt").read())')), write("side.txt", "1")
    experiment, folder = banked("mine", toy, {})
    with Trainer(experiment, 0, Rank(TrialResources())) as trainer:
        trainer.fit([Interrupt(1, folder.checkpoint)])
    write("side.txt", "2")
    with pytest.raises(UserError, match=r"side\.txt, which has changed since seed 0"):
        plan("mine", toy)


def test_a_record_holds_no_absolute_path_and_its_seed_still_knows_the_file(toy, tmp_path_factory):
    file = write(tmp_path_factory.mktemp("far") / "side.txt", "1")
    write("methods/mine.py", reporting(f"int(open({str(file)!r}).read())"))
    worker(item := planned("mine", toy))
    assert list(json.loads(item.folders[0].result.read_text())["reads"]) == [".../side.txt"]
    write(file, "2")
    with pytest.raises(UserError, match="which has changed"):
        planned("mine", toy)


def test_what_a_method_writes_and_what_libraries_read_is_no_input(toy):
    steps = 'torch.save(torch.rand(1), "best.pt") or 0 * torch.load("best.pt")[0] + len(dict(os.environ)) * 0 + 5'
    head = "import colorsys, os, tempfile\nos.environ['MINE'] = '1'\nos.environ['MINE'], os.getenv('RANK')"
    write("methods/mine.py", reporting(f"({steps})", head))
    item = planned("mine", toy)
    assert (worker(item), worker(item, 1), planned("mine", toy).pending()) == (5, 5, [])
    assert json.loads(item.folders[1].result.read_text())["reads"] == {}


DECLARED = "\n    class Config(Method.Config):\n        priors: Path = Path('priors')\n"
SUM_OF_PRIORS = "sum(int(file.read_text()) for file in self.config.priors.glob('*.txt'))"


def test_a_declared_folder_is_hashed_by_its_content(toy):
    write("methods/mine.py", reporting(SUM_OF_PRIORS) + DECLARED), write("priors/a.txt", "1")
    assert worker(first := planned("mine", toy)) == 1
    write("priors/b.txt", "2")
    assert "priors is not as it was when this row was planned" in worker(first, 1)
    with pytest.raises(UserError, match="needs priors as the run had it"):
        invoke("export", "mine", "--output", "a.npz")
    assert worker(second := planned("mine", toy)) == 3 and identity(second) != identity(first)
    assert json.loads(second.folders[0].result.read_text())["reads"] == {}
    assert len({row["name"] for row in table_rows()}) == 2
    Path("priors/b.txt").unlink()
    assert planned("mine", toy).pending() == [1]


def test_two_methods_each_get_their_own_helper(toy):
    for number in (1, 2):
        write(
            f"{number}/m{number}.py", reporting("0", "sys.path.append(str(HERE))\nimport helper\nVALUE = helper.VALUE")
        )
        save(f"{number}/helper.py", number)
    plugins = [item.experiment.model_spec.plugin for item in plan("1/m1.py,2/m2.py", toy).experiments]
    assert [sys.modules[plugin.load().__module__].VALUE for plugin in plugins] == [1, 2]
    expected = [{"helper.py": syntax_digest(b"VALUE = %d" % number)} for number in (1, 2)]
    assert [plugin.opened_files() for plugin in plugins] == expected


def write_folder(folder, offset=1, scale=10, entry="__init__.py"):
    write(f"{folder}/__init__.py", "")
    write(f"{folder}/{entry}", reporting("value()", "from .parts.sums import value"))
    read = 'json.loads((Path(__file__).parents[1] / "data/scale.json").read_text())'
    write(
        f"{folder}/parts/sums.py",
        f"import json\nfrom pathlib import Path\n\ndef value():\n    return {offset} + {read}\n",
    )
    write(f"{folder}/data/scale.json", str(scale))


def test_a_folder_is_a_method_that_is_kept_and_reaches_a_node_without_it(toy):
    write_folder("methods/my-idea")
    write("methods/my-idea/my-idea.toml", 'title = "In it"'), write("methods/my-idea/result.json", "no record")
    item = planned("my-idea", toy)
    assert "In it" in invoke("list").stdout and identity(planned("methods/my-idea/", toy)) == identity(item)
    kept = item.folders[0].path.parent / "source" / "my-idea"
    assert (kept / "data/scale.json").read_text() == "10" and (kept / "my-idea.toml").exists()
    assert "damaged" not in invoke("status").output

    write("methods/my-idea/.notes.swp", "x"), write("methods/my-idea/my-idea.toml", 'title = "Renamed"')
    assert identity(planned("my-idea", toy)) == identity(item)
    ids = {identity(item)}
    for change in ({"offset": 2}, {"scale": 20}):
        write_folder("methods/my-idea", **change)
        ids.add(identity(planned("my-idea", toy)))
    assert len(ids) == 3 and worker(item) == 11
    shutil.rmtree("methods"), shutil.rmtree(kept)
    assert worker(item, 1) == 11


def test_a_folders_data_that_changes_while_it_trains_stops_it(toy):
    write_folder("mine")
    edit = 'def value():\n    __import__("os").system("echo 7 > mine/data/scale.json")\n'
    write("mine/parts/sums.py", Path("mine/parts/sums.py").read_text().replace("def value():\n", edit))
    assert "scale.json, which has changed" in worker(planned("mine", toy))


def test_tracebacks_show_a_folders_real_files_with_the_lines_that_ran(toy):
    write_folder("methods/mine", offset="1 / 0")
    item = planned("mine", toy)
    write_folder("methods/mine", scale=3)
    error, path = worker(item), Path("methods/mine/parts/sums.py").absolute()
    assert f'File "{path}", line 5, in value\n    return 1 / 0 + ' in error
    assert linecache.getline(str(path), 5).startswith("    return 1 / 0")  # where pdb looks


def test_a_folders_card_size_and_imports(toy, monkeypatch):
    write("methods/mine/__init__.py", PLUGIN), write("methods/mine.toml", "[presets.shapes]\ntrain.lr = 0.25")
    write("methods/utils/__init__.py", "from czsl_bench import layers")
    assert plan("mine", toy).experiments[0].experiment.settings.train.lr == 0.25
    write("methods/mine/runs/result.json", "")
    assert plan("mine", toy, {"paths.runs": "methods/mine/runs"}).experiments[
        0
    ].experiment.model_spec.plugin.snapshot.digests.keys() == {"__init__.py"}
    write("methods/mine/mine.toml", "")
    with pytest.raises(UserError, match="two cards"):
        plan("mine", toy)
    write("methods/mine/helper.py", ""), write("methods/mine/__init__.py", f"import helper\n{PLUGIN}")
    with pytest.raises(UserError, match=r"`from \. import helper`"):
        plan("mine", toy)
    write("loose/helper.py", ""), write("loose/one.py", f"import helper\n{PLUGIN}")
    with pytest.raises(UserError, match=r"move this one to .*loose/one/__init__\.py"):
        plan("loose/one.py", toy)
    with Path("methods/mine/weights.pt").open("wb") as file:
        file.truncate(snapshot.MAX_BYTES + 1)
    with pytest.raises(UserError, match=r"over the limit .* 50\.0 MB in 5,000 files; it holds weights\.pt"):
        plan("mine", toy)


def test_a_local_method_wins_over_a_built_in_one_with_a_note(toy, caplog):
    write("methods/compcos.py", PLUGIN)
    with caplog.at_level("INFO"):
        assert not plan("compcos", toy).experiments[0].experiment.run.built_in
    assert "not the built-in method of that name" in caplog.text


def test_a_package_runs_as_it_was_hashed_and_its_data_is_part_of_the_id(toy, monkeypatch):
    write_folder("site/their_lab", entry="mine.py")
    install(monkeypatch)
    item = planned("mine", toy)
    write_folder("site/their_lab", offset=2, entry="mine.py")
    assert worker(item) == 11
    write_folder("site/their_lab", scale=20, entry="mine.py")
    assert worker(item, 1) == 11
    changed = planned("mine", toy)
    assert (changed.pending(), worker(changed)) == ([0, 1], 21)


def test_a_large_packages_data_is_not_copied_and_a_change_to_it_stops_the_run(toy, monkeypatch):
    write_folder("site/their_lab", entry="mine.py")
    install(monkeypatch)
    monkeypatch.setattr(snapshot, "MAX_BYTES", 10)
    item = planned("mine", toy)
    assert worker(item) == 11 and "data/scale.json" not in item.experiment.model_spec.plugin.snapshot.contents
    write_folder("site/their_lab", scale=20, entry="mine.py")
    assert "have changed since this experiment was planned" in worker(item, 1)


def test_a_built_in_method_that_was_edited_after_planning_is_not_run(monkeypatch):
    write("site/edited_later.py", PLUGIN)
    monkeypatch.syspath_prepend(Path("site").absolute())
    plugin = Plugin.read(registry.Entry("x", Path("site/edited_later.py"), registry.BUILT_IN, "edited_later"))
    write("site/edited_later.py", PLUGIN.replace("16", "8"))
    with pytest.raises(UserError, match="has changed"):
        plugin.load()


RESTYLED = '"""What it is."""\r\n' + PLUGIN.replace('"ce"', "'ce'").replace(
    "(x)\n", "(\n            x,  # pooled\n        )\n"
)


def test_comments_and_formatting_create_no_new_experiment(toy):
    write("methods/mine.py", PLUGIN)
    before = plan("mine", toy).identities()
    write("methods/mine.py", RESTYLED.replace("(Method):\n", '(Method):\n    """A sum."""\n\n'))
    assert plan("mine", toy).identities() == before


def test_the_digest_of_a_syntax_tree():
    sample = b'class A(B, k=1):\n    "doc"\n    def f(self, x=u"a", *, y=1e3) -> None:\n'
    sample += b'        return f"{x!r:>{y}}" if x[1:] else ...\n'
    assert syntax_digest(sample) == "b6c003f8fad9b958"  # stored ids hold it
    unlike = ["x = 1", "x = 1.0", "x = True", "x = '1'", "x = b'1'", "x = (1,)", "x = [1]", "y = 1", "x == 1", "x = -1"]
    unlike += ["x[1:]", "x[:1]", "f(a, b)", "f(b, a)", "f(a(b))", "f(a)(b)", "{**a}", "{None: a}", "def ("]
    unlike += ["if a:\n b\n c", "if a:\n b\nc", "if a:\n b\nelse:\n c", "'one'\nf(__doc__)", "'two'\nf(__doc__)"]
    unlike += ["lambda *, a: 0", "lambda *, a=None: 0"]
    assert len({syntax_digest(source.encode()) for source in unlike}) == len(unlike)


LATER_SETTINGS = {"protocol": ("resize", "augment", "normalize", "shots"), "method": ("wording",)}


def as_stored(item, number, source, reads=None, **changes):
    """Rewrites a row's finished seeds as an earlier format stored them. Returns the id that it gave them."""
    row = item.folders[0].path.parent
    for file in row.glob("seed-*/result.json"):
        record = json.loads(file.read_text()) | {"format": number, "reads": reads or {}, **changes}
        record["content"] |= {"source": source, "files": {}} | ({"code": ""} if number == 1 else {})
        del record["settings"]["train"]["ema_warmup"], record["settings"]["train"]["compile_backend"]
        for table, names in LATER_SETTINGS.items():
            record["settings"][table] = {k: v for k, v in record["settings"][table].items() if k not in names}
        write(file, json.dumps(record))
    (row / "plan.json").unlink(), shutil.rmtree(row / "source", ignore_errors=True)
    stored = read_run(Record, file).identity()
    row.rename(row.with_name(f"{record['method']}-{stored}"))
    return stored


def test_a_loose_methods_stored_id_stays_also_after_a_comment(toy):
    write("methods/mine.py", text := reporting("1"))
    worker(item := planned("mine", toy))
    stored = as_stored(item, 1, digest(text))
    write("methods/mine.py", f"# a comment\n{text}")
    item = planned("mine", toy)
    assert (identity(item), item.pending(), worker(item, 1)) == (stored, [1], 1)
    assert item.experiment.run.declared_id() != stored and identity(planned("mine", toy)) == stored
    assert [(row["id"], row["n"]) for row in table_rows()] == [(stored, 2)]
    assert "red" in invoke("predict", "mine", toy.parent / "images/red dog/0.png", "--top", 16).stdout
    invoke("rescore", "mine")
    assert [row["n"] for row in table_rows()] == [2, 2]


def test_a_packages_stored_id_stays(toy, monkeypatch):
    write_folder("site/their_lab", entry="mine.py")
    install(monkeypatch)
    worker(item := planned("mine", toy))
    stored = as_stored(item, 1, digest(*(path.read_bytes() for path in sorted(Path("site/their_lab").rglob("*.py")))))
    assert identity(planned("mine", toy)) == stored
    write("site/their_lab/data/scale.json", "20")
    assert planned("mine", toy).pending() == [0, 1]


def test_of_two_stored_experiments_that_collide_the_one_with_more_seeds_is_continued(toy):
    write("methods/mine.py", reporting("1"))
    ids = {}
    for source, seeds in (("a", 1), ("b", 2), ("c", 1)):
        item = planned("mine", toy)
        [worker(item, seed) for seed in range(seeds)]
        ids[source] = as_stored(item, 2, source)
        Path("runs").rename(source)
    for source in ids:
        shutil.copytree(source, "runs", dirs_exist_ok=True)
    item = planned("mine", toy)
    assert (identity(item), item.pending()) == (ids["b"], [])
    assert {row["id"] for row in table_rows()} == set(ids.values())


@pytest.mark.parametrize("declared", [True, False])
def test_an_experiment_of_format_2_is_checked_against_the_files_that_it_read(toy, declared):
    write("methods/mine.py", reporting("int(open('priors/a.txt').read())") + DECLARED * declared)
    read = {"./priors/a.txt": snapshot.file_digest(write("priors/a.txt", "1"))}
    worker(item := planned("mine", toy))
    write(item.folders[0].path.parent / "reads.jsonl", json.dumps(*read.items()) + '\n["cut", "sh')
    stored = as_stored(item, 2, "as it was")
    item = planned("mine", toy)
    assert (identity(item), item.pending()) == (stored, [1])
    write("priors/a.txt", "2")
    if declared:
        item = planned("mine", toy)
        assert identity(item) != stored and item.pending() == [0, 1]
    else:
        with pytest.raises(UserError, match=r"a\.txt, which has changed"):
            planned("mine", toy)


@pytest.mark.parametrize(
    ("number", "version", "name", "done"),
    [(1, 1, "dark grey", True), (2, 1, "dark grey", True), (2, 2, "dark_grey", True), (1, 1, "dark_grey", False)],
)
def test_the_prompt_methods_correct_experiments_are_done_and_the_wrong_ones_are_not(
    own_toy, number, version, name, done
):
    (clip := Path("clip").absolute()).mkdir()
    tiny_clip(clip).save_pretrained(clip)
    write(own_toy, own_toy.read_text().replace(",dark grey,", f",{name},"))
    settings = {
        "protocol.backbone": f"hf:{clip}",
        "protocol.resize": "imagenet",
        "protocol.augment": "crop",
        **ONE_EPOCH,
    }
    train("csp", own_toy, settings)
    item = plan("csp", own_toy, settings).experiments[0]
    stored = as_stored(item, number, "", method_version=version)
    item = plan("csp", own_toy, settings).experiments[0]
    assert (identity(item) == stored, not item.pending()) == (done, done) and table_rows()[0]["id"] == stored
    with nullcontext() if done else pytest.raises(UserError, match="another version"):
        invoke("export", "csp", "--output", "a.npz")


def test_a_subclass_with_a_version_of_its_own_follows_its_parents(toy, monkeypatch):
    write("methods/mine.py", "from czsl_methods.tmn import TMN\n\nclass Mine(TMN):\n    version = 5\n")
    before = plan("mine", toy).identities()
    monkeypatch.setattr(TMN, "version", 2)
    assert plan("mine", toy).identities() != before


@pytest.mark.parametrize("home", ["methods/mine.py", "methods/mine/__init__.py"])
def test_a_runs_own_copy_is_used_and_a_strangers_only_after_a_question(toy, monkeypatch, home):
    write(home, PLUGIN + "print('their code ran')\n")
    train("mine", toy)
    invoke("export", "mine", "--output", "then.npz")
    write(home, PLUGIN.replace("16", "8"))
    invoke("export", "mine", "--output", "now.npz"), invoke("rescore", "mine")
    assert np.array_equal(np.load("then.npz")["scores"], np.load("now.npz")["scores"])
    shutil.rmtree("methods")
    image, rescored = toy.parent / "images/red dog/0.png", next(row["id"] for row in table_rows() if row["rescored"])
    invoke("predict", rescored, image)

    def as_a_stranger(*arguments, answer=""):
        as_a_new_process()
        return CliRunner().invoke(cli, list(map(str, arguments)), input=answer)

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another user").absolute()))
    for words in (["predict", image], ["export", "--output", "a.npz"], ["inspect"], ["rescore"], ["reproduce"]):
        for answer in ("", "n\n"):
            refused = as_a_stranger(words[0], "mine", *words[1:], answer=answer)
            assert "--trust-source" in str(refused.exception) and "their code ran" not in refused.output
    assert as_a_stranger("predict", "mine", image, answer="y\n").exit_code == 0
    assert as_a_stranger("predict", "mine", image).exit_code == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("a third").absolute()))
    assert as_a_stranger("predict", "mine", image, "--trust-source").exit_code == 0
    for copy in Path("runs").rglob("*.py"):
        write(copy, PLUGIN + "print('other code ran')\n")
    assert "is not the code that this run had" in str(as_a_stranger("predict", "mine", image).exception)
