"""Tests `data fetch` against a local server, with archives that have the published structure."""

import gzip
import hashlib
import http.server
import io
import json
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from czsl_bench.data.fetching import archives, download
from czsl_bench.data.standard import LISTS, METADATA
from czsl_bench.data.word_vectors import name_vectors
from czsl_bench.errors import UserError
from support import invoke, toy_rows, write, write_standard


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cut = set()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path / "served")

        def copyfile(self, source, output):
            once = "flaky" in self.path and self.path not in cut
            cut.add(self.path)
            output.write(source.read(100 if once or "cut" in self.path else -1))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture(autouse=True)
def only_our_server(monkeypatch):
    """A test that would reach for a published address fails instead."""
    get = download.pooch.HTTPDownloader.__call__

    def guarded(self, url, *arguments, **options):
        assert url.startswith("http://127.0.0.1:"), url
        return get(self, url, *arguments, **options)

    monkeypatch.setattr(download.pooch.HTTPDownloader, "__call__", guarded)
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))


@pytest.fixture(autouse=True)
def served(toy):
    def rows(image):
        return [
            {"image": image(Path(i), a, o), "_image": f"Shoes/{i}", "attr": a, "obj": o, "set": s}
            for i, a, o, s, *_ in toy_rows()
        ]

    write_standard(Path("split/mit-states"), rows(lambda i, a, o: f"{i.parent.name.replace(' ', '_')}/{i.name}"))
    write_standard(Path("split/ut-zap50k"), rows(lambda i, a, o: f"{a}_{o}/{i.name}"))
    write_standard(Path("whole/cgqa"), rows(lambda i, a, o: str(i.relative_to("images"))))
    for place in ("mit/release_dataset", "ut/ut-zap50k-images/Shoes", "whole/cgqa"):
        shutil.copytree(toy.parent / "images", f"{place}/images")
    write("glove/glove.6B.300d.txt", "the 1 2\n"), write("glove/glove.6B.50d.txt", "the 1\n")
    shutil.make_archive("served/split", "gztar", "split")
    for name in ("mit", "ut", "whole", "glove"):
        shutil.make_archive(f"served/{name}", "zip", name)


@pytest.mark.parametrize(
    ("name", "urls", "image"),
    [
        ("mit-states", ["split={}/split.tar.gz", "images={}/mit.zip"], "dark_grey_cat/0.png"),
        ("ut-zappos", ["split={}/split.tar.gz", "images={}/ut.zip"], "red_cat/0.png"),
        ("cgqa", ["{}/whole.zip?flaky=1"], "red cat/0.png"),
        ("vaw-czsl", ["{}/whole.zip"], "red cat/0.png"),
    ],
)
def test_fetch(server, toy, name, urls, image):
    arguments = ["data", "fetch", name, *(f"--url={url.format(server)}" for url in urls)]
    invoke(*arguments)
    assert Path("data", name, "images", image).is_file()
    fingerprints = {invoke("data", "verify", dataset).stdout.split("Fingerprint")[1] for dataset in (name, toy)}
    assert len(fingerprints) == 1
    assert "already" in invoke(*arguments).stderr


def test_glove(server):
    invoke("data", "fetch", "glove", "--url", f"{server}/glove.zip")
    assert [path.name for path in Path("data/glove").iterdir()] == ["glove.6B.300d.txt"]


@pytest.mark.parametrize(
    ("name", "brought"),
    [
        ("mit-states", ["mit/release_dataset", "served/split.tar.gz"]),
        ("ut-zappos", ["split", "served/ut.zip"]),
        ("vaw-czsl", ["whole/cgqa"]),
    ],
)
def test_from_what_the_user_has(name, brought):
    before = sorted(Path(brought[0]).rglob("*"))
    invoke("data", "fetch", name, *(f"--from={path}" for path in brought))
    assert "Fingerprint" in invoke("data", "verify", name).stdout
    assert sorted(Path(brought[0]).rglob("*")) == before


@pytest.mark.parametrize(
    ("path", "cause"), [("gone.zip", "404"), ("page.zip", "web page"), ("whole.zip?cut", "Cannot download")]
)
def test_a_bad_address_says_what_to_do_by_hand(server, path, cause):
    write("served/page.zip", "<!doctype html><title>Moved</title>")
    with pytest.raises(UserError, match=f"{cause}.*by hand.*data/downloads/cgqa.zip"):
        invoke("data", "fetch", "cgqa", "--url", f"{server}/{path}")
    assert not [path for path in Path("data").rglob("*") if path.is_file() and path.suffix != ".lock"]
    shutil.copy("served/whole.zip", "data/downloads/cgqa.zip")
    assert invoke("data", "fetch", "cgqa", "--url", f"{server}/{path}").stdout == "data/cgqa\n"


def test_an_incomplete_dataset_is_not_put_in_place():
    Path("whole/cgqa/images/red cat/0.png").unlink()
    with pytest.raises(UserError, match="missing"):
        invoke("data", "fetch", "cgqa", "--from", "whole")
    assert not Path("data/cgqa").exists()


def test_free_disk_is_checked_first(server, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(UserError, match=r"Downloading and unpacking cgqa\.zip needs"):
        invoke("data", "fetch", "cgqa", "--url", f"{server}/whole.zip")


@pytest.mark.parametrize("entry", ["../escaped", "a/../../escaped", "..\\escaped", "{}/escaped"])
def test_no_entry_is_written_outside(entry, tmp_path):
    with zipfile.ZipFile("bad.zip", "w") as zipped, tarfile.open("bad.tar", "w") as tar:
        zipped.writestr(entry.format(tmp_path), "x")
        tar.addfile(tarfile.TarInfo(entry.format(tmp_path)), io.BytesIO())
    for archive in ("bad.zip", "bad.tar"):
        with pytest.raises(UserError, match="outside"):
            archives.unpack(Path(archive), Path("out"))
    assert not Path("escaped").exists()


def test_links_and_huge_contents_are_refused():
    link, huge = tarfile.TarInfo("link"), tarfile.TarInfo("huge")
    link.type, link.linkname, huge.size = tarfile.SYMTYPE, "..", archives.MAX_BYTES + 1
    for member, message in ((link, "a link"), (huge, "limit")):
        Path("bad.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
        with pytest.raises(UserError, match=message):
            archives.unpack(Path("bad.tar"), Path("out"))


def fetch(name, *brought, **urls):
    addresses = [f"--url={key}={url}" for key, url in urls.items()]
    return invoke("data", "fetch", name, *(f"--from={path}" for path in brought), *addresses)


def fingerprint(dataset):
    return json.loads(invoke("data", "verify", dataset, "--json").stdout)["fingerprint"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    ("name", "there", "brought"),
    [
        ("mit-states", {"mit-states": "mit/release_dataset"}, ["served/split.tar.gz"]),
        ("mit-states", {"mit-states": "split/mit-states"}, ["served/mit.zip"]),
        ("mit-states", {"mit-states": "split/mit-states"}, ["served/split.tar.gz", "mit/release_dataset/images"]),
        ("mit-states", {"mit-states": "mit"}, ["data/mit-states", "split"]),
        ("mit-states", {"mit-states": "split", "mit-states/more": "mit"}, []),
        ("mit-states", {"mit-states": "served"}, []),
        ("ut-zappos", {"ut-zap50k": "split/ut-zap50k"}, ["served/ut.zip"]),
        ("cgqa", {"cgqa": "whole"}, []),
    ],
)
def test_a_half_made_folder_is_completed_and_nothing_in_it_is_lost(toy, name, there, brought):
    for target, source in there.items():
        shutil.copytree(source, f"data/{target}")
    before = contents("data")
    fetch(name, *brought)
    assert fingerprint(name) == fingerprint(toy)
    assert before.items() <= contents("data").items()


@pytest.mark.parametrize("gone", ["images/red cat/0.png", METADATA, f"{LISTS}/val_pairs.txt"])
def test_an_interrupted_unpacking_is_finished(server, toy, gone):
    root = shutil.copytree("whole/cgqa", Path("data/cgqa"))
    for cut in (root / "images/red dog/1.png", root / METADATA):
        cut.write_bytes(cut.read_bytes()[:500])
    (root / gone).unlink()
    (root / "images/red dog/2.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"data fetch cgqa|Get the file again"):
        fingerprint("cgqa")
    fetch("cgqa", all=f"{server}/whole.zip")
    assert fingerprint("cgqa") == fingerprint(toy)


def test_a_folder_that_cannot_be_completed_is_left_as_it_was():
    shutil.copytree("split/mit-states", "data/mit-states")
    Path("mit/release_dataset/images/red cat/0.png").unlink()
    write("notes/a.txt", "a")
    before = contents("data/mit-states")
    missing = "1 image of 89 missing: release_dataset/images/red cat/0.png"
    for brought, message in (("mit", missing), ("notes", "notes holds no part")):
        with pytest.raises(UserError, match=message):
            fetch("mit-states", brought)
        assert contents("data/mit-states") == before


def test_lists_are_derived_from_the_rows_until_the_real_ones_come(toy):
    rows = torch.load(f"split/mit-states/{METADATA}")
    Path("mirror").mkdir()
    torch.save([*rows, {**rows[0], "attr": "NA"}, {**rows[0], "obj": "bee", "set": "NA"}], f"mirror/{METADATA}")
    assert "Pairs without images cannot be recovered" in fetch("mit-states", "mirror", "served/mit.zip").stderr
    assert fingerprint("mit-states") == fingerprint(toy)
    assert "cannot be recovered" in invoke("data", "verify", "mit-states").stderr
    with open(f"split/mit-states/{LISTS}/val_pairs.txt", "a") as file:
        file.write("green+dog\n")
    fetch("mit-states", "split")
    report = invoke("data", "verify", "mit-states").stderr
    assert "1 val pair without images: green dog" in report and "recovered" not in report


def drive_parts(top):
    """Three zips that share the files out among them, as Google Drive does."""
    files = sorted(path for path in Path("whole/cgqa").rglob("*") if path.is_file())
    parts = [write(f"drive/part-00{number}.zip", "") for number in (1, 2, 3)]
    for number, part in enumerate(parts):
        with zipfile.ZipFile(part, "w") as zipped:
            for file in files[number::3]:
                zipped.write(file, f"{top}{file.relative_to('whole/cgqa')}")
    return parts


@pytest.mark.parametrize("top", ["VAW-CZSL/", ""])
@pytest.mark.parametrize("form", ["each", "their folder", "a zip of them", "unpacked apart"])
def test_a_download_in_several_archives(toy, top, form):
    brought = drive_parts(top)
    if form == "unpacked apart":
        for part in brought:
            shutil.unpack_archive(part, f"apart/{part.stem}")
        brought = ["apart"]
    elif form == "their folder":
        write("drive/other.zip", "no archive")
        brought = ["drive"]
    elif form == "a zip of them":
        brought = [shutil.make_archive("all", "zip", "drive")]
    fetch("vaw-czsl", *brought)
    assert fingerprint("vaw-czsl") == fingerprint(toy)


def test_the_images_in_a_zip_inside_the_folder(toy):
    shutil.make_archive("whole/cgqa/images", "zip", "whole/cgqa", "images")
    shutil.rmtree("whole/cgqa/images")
    fetch("vaw-czsl", shutil.make_archive("drive", "zip", "whole/cgqa"))
    assert fingerprint("vaw-czsl") == fingerprint(toy)


def test_a_forgotten_archive_is_asked_for():
    for part in (parts := drive_parts("vaw/")):
        with pytest.raises(UserError, match=r"(images of \d+ missing|No metadata).*several parts"):
            fetch("vaw-czsl", *(other for other in parts if other != part))
        assert not Path("data/vaw-czsl").exists()


def test_another_datasets_archive_in_a_folder_is_not_taken():
    shutil.make_archive("downloads/cgqa", "zip", "whole")
    with pytest.raises(UserError, match="No metadata"):
        fetch("vaw-czsl", "downloads")


def test_a_nested_folder_is_found(toy):
    shutil.copytree("whole", "data/cgqa")
    assert fingerprint("cgqa") == fingerprint("data/cgqa") == fingerprint("whole") == fingerprint(toy)
    with pytest.raises(UserError, match="several datasets: mit-states, ut-zap50k"):
        fingerprint("split")


def test_a_truncated_download_is_repeated(server, toy):
    write("data/downloads/cgqa.zip", "PK")
    assert "downloaded again" in fetch("cgqa", all=f"{server}/whole.zip").stderr
    assert fingerprint("cgqa") == fingerprint(toy)


def test_checksums(server, toy):
    def card(checksum):
        write(
            "datasets/ours.toml", f'[archives.all]\nurl = "{server}/whole.zip"\nfile = "a.zip"\nchecksum = "{checksum}"'
        )

    right = hashlib.sha256(Path("served/whole.zip").read_bytes()).hexdigest()
    for checksum, message in ((right, "Write sha256:"), (f"sha256:{'0' * 64}", f"has the checksum sha256:{right}")):
        card(checksum)
        with pytest.raises(UserError, match=message):
            fetch("ours")
    assert not Path("data/ours").exists() and not Path("data/downloads/a.zip").exists()
    assert "not the published sha256:000" in fetch("ours", all=f"{server}/whole.zip?mirror").stderr
    shutil.rmtree("data")
    card(f"SHA256:{right.upper()}")
    assert "checksum" not in fetch("ours").stderr and fingerprint("ours") == fingerprint(toy)


@pytest.mark.parametrize("first", ["gone.zip", "mit.zip"])
def test_a_mirror_is_tried_if_the_first_address_fails(server, toy, first):
    checksum = hashlib.sha256(Path("served/whole.zip").read_bytes()).hexdigest()
    addresses = f'url = "{server}/{first}"\nmirrors = ["{server}/whole.zip"]'
    write("datasets/ours.toml", f'[archives.all]\n{addresses}\nfile = "a.zip"\nchecksum = "sha256:{checksum}"')
    assert "Trying the next address" in " ".join(fetch("ours").stderr.split())
    assert fingerprint("ours") == fingerprint(toy)


FASTTEXT = b"2 2\nthe 1 2\nred 3 4\n"
WORD2VEC = b"2 3\nthe " + np.array([0, 0, 0], "<f4").tobytes() + b"red " + np.array([5, 6, 7], "<f4").tobytes()


def test_fasttext_and_word2vec(server):
    def red():
        return name_vectors(["fastText", "word2vec"], ["red"], {}, Path("data"), None).tolist()

    with pytest.raises(UserError, match="data fetch fasttext"):
        red()
    Path("served/f.gz").write_bytes(gzip.compress(FASTTEXT))
    Path("served/w.gz").write_bytes(gzip.compress(WORD2VEC))
    fetch("fasttext", all=f"{server}/f.gz"), fetch("word2vec", all=f"{server}/w.gz")
    assert red() == [[3, 4, 5, 6, 7]]
    shutil.rmtree("data")
    write("mine/cc.en.300.vec", FASTTEXT.decode())
    Path("mine/GoogleNews-vectors-negative300.bin.gz").write_bytes(gzip.compress(WORD2VEC))
    fetch("fasttext", "mine/cc.en.300.vec"), fetch("word2vec", "mine")
    assert red() == [[3, 4, 5, 6, 7]] and len(contents("mine")) == 2


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.vec.gz", gzip.compress(FASTTEXT)[:-9], "not a whole gzip file"),
        ("a.vec", b"<html>Moved</html>", "holds no word vectors"),
        ("glove.txt", FASTTEXT, "is not cc.en.300.vec"),
    ],
)
def test_other_files_are_not_taken_for_vectors(file, content, message):
    Path(file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        fetch("fasttext", file)
    assert not Path("data/fasttext").exists()


def test_glove_unpacked_into_a_folder_of_its_own():
    shutil.copytree("glove", "data/glove/glove.6B")
    fetch("glove")
    assert name_vectors(["glove"], ["the"], {}, Path("data"), None).tolist() == [[1, 2]]
