"""Ids, records and output do not depend on the system, and files and locks behave alike on each."""

import hashlib
import json
import os
import subprocess
import threading
from pathlib import Path

from czsl_bench import system
from czsl_bench.files import write_atomically
from czsl_bench.plugins import opened_files, snapshot
from czsl_bench.plugins.side_files import path_digest
from czsl_bench.records.seed_folder import SeedFolder
from support import COMMAND, PLUGIN, ROOT, plan, train, write

FOLDER_METHOD = "from pathlib import Path\n" + PLUGIN.replace(
    "class Sum(Method):\n",
    'class Sum(Method):\n    class Config(Method.Config):\n        table: Path = Path("side/table.txt")\n\n',
)


def write_method(newline):
    write("methods/sum/__init__.py", FOLDER_METHOD.replace("\n", newline))
    write("methods/sum/data/priors.txt", f"1{newline}2{newline}")
    write("side/table.txt", f"a{newline}b{newline}")


def test_an_id_is_the_same_with_either_line_ending_and_on_every_system(toy):
    for newline in ("\n", "\r\n"):
        write_method(newline)
        run = plan("sum", toy).experiments[0].experiment.run
        assert run.settings.method == {"table": "side/table.txt"}
        assert run.content.files == {"side/table.txt": hashlib.sha256(b"a\nb\n").hexdigest()[:16]}
        assert (run.content.code, run.content.backbone, run.content.words) == (
            "f236629ca0ff183c",
            "3bc1a8f768f99ae5",
            "c251e2463f949b42",
        )


def test_a_seed_whose_files_were_hashed_with_crlf_keeps_its_id_and_counts_as_done(toy, monkeypatch):
    write_method("\r\n")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(snapshot, "_data_digest", lambda file, _: hashlib.sha256(file.read()).hexdigest()[:16])
        ((folder, record),) = train("sum", toy)
    snapshot._digest_once.cache_clear()
    (folder.path.parent / "plan.json").unlink()
    folder.result.write_text(json.dumps(record | {"format": 3}))
    (planned,) = plan("sum", toy).experiments
    assert planned.experiment.run.content.files != record["content"]["files"]
    assert planned.folders == [folder] and not planned.pending()
    assert not opened_files.changed({"./side/table.txt": record["content"]["files"]["side/table.txt"]}, Path())


def test_only_text_is_hashed_without_its_line_endings(monkeypatch):
    monkeypatch.setattr(snapshot, "_BLOCK_BYTES", 2)  # so that blocks end between a CR and its LF
    assert snapshot.content_digest("x", b"a\r\nb\r\r\n") == hashlib.sha256(b"a\nb\r\n").hexdigest()[:16]
    assert snapshot.content_digest("x", b"\0\r\n") == hashlib.sha256(b"\0\r\n").hexdigest()[:16]


def test_a_declared_folder_is_hashed_without_a_file_managers_files():
    before = path_digest(write("side/table.txt", "1").parent)
    write("side/.DS_Store", "x")
    assert path_digest(Path("side")) == before != path_digest(Path("side"), exact=True)


def test_a_record_names_opened_files_with_slashes_and_without_an_absolute_path(toy, tmp_path_factory):
    far = write(tmp_path_factory.mktemp("far") / "far.txt", "1")
    paths = [str(path) for path in (far, write("in/near.txt", "2"), write("in/whole.txt", "3").absolute())]
    write("methods/sum.py", f"{PLUGIN}\nfor path in {paths!r}:\n    open(path).close()\n")
    ((_, record),) = train("sum", toy)
    assert set(record["reads"]) == {".../far.txt", "./in/near.txt", "../in/whole.txt"}


def test_output_is_utf8_whatever_the_consoles_encoding():
    done = subprocess.run([*COMMAND, "new", "↗"], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "'↗' cannot name a method" in done.stderr.decode() and b"\r" not in done.stderr


def test_a_seed_is_running_while_its_lock_is_held():
    folder = SeedFolder(Path("seed-0"))
    with folder.lock():
        assert folder.state() == "running"
    assert folder.state() == "missing"


def test_shared_locks_keep_out_only_an_exclusive_one():
    path = write("lock", "")
    with path.open("rb") as last:
        with path.open("rb") as first, path.open("rb") as second:
            assert system.try_lock(first.fileno(), shared=True) and system.try_lock(second.fileno(), shared=True)
            assert not system.try_lock(last.fileno(), shared=False)
        assert system.try_lock(last.fileno(), shared=False)


def test_a_file_is_replaced_once_its_reader_is_done():
    reader = write("file", "old").open("rb")
    threading.Timer(0.2, reader.close).start()
    write_atomically(Path("file"), "new")
    assert Path("file").read_text() == "new"


def test_a_part_of_a_file_is_read_at_its_offset():
    with write("file", "ab\r\n\x1acd").open("rb") as file:
        target = bytearray(5)
        assert system.read_at(file.fileno(), 1, memoryview(target)) and target == b"b\r\n\x1ac"
        assert not system.read_at(file.fileno(), 3, memoryview(target))


def test_the_packages_hold_no_symbolic_link():
    assert not [
        path for top in ("czsl_bench", "methods", "datasets") for path in (ROOT / top).rglob("*") if path.is_symlink()
    ]
