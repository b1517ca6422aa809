"""Telling a published split from one that resembles it, and the real archives' names on every system."""

import hashlib
import json
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from czsl_bench.data import file_names, locations, standard
from czsl_bench.data.file_names import portable_path
from czsl_bench.errors import UserError
from support import SHARED, invoke, needs_shared, toy_rows, write, write_standard

SPLITS = SHARED / "data/splits"
ARCHIVE = SPLITS / "compositional_split_natural.tar.gz"
# Each of these is of a kind that MIT-States has, or that Windows forbids.
AWKWARD_NAMES = ["?url=a%2Fb.png", "*url=a%2Fb.png", "C:%5Cfakepath.png", "a_|_b.png", "x" * 226 + ".png", "nul.png"]


def toy_metadata():
    return [
        {"image": image.removeprefix("images/"), "attr": attr, "obj": obj, "set": split}
        for image, attr, obj, split, *_ in toy_rows()
    ]


def verified(dataset):
    return json.loads(invoke("data", "verify", dataset, "--json").stdout)


def write_card(counts, digests):
    tables = {"counts": counts, "digests": digests}
    lines = [f"{table}.{key} = {value!r}" for table, values in tables.items() for key, value in values.items()]
    write("datasets/ours.toml", "\n".join(['path = "../toy"', *lines]))


@pytest.mark.parametrize("other_row", ["red dog/4.png", "red fox/0.png"], ids=["splits", "labels"])
def test_only_the_published_split_is_called_published(own_toy, other_row):
    rows = toy_metadata()
    published = verified(write_standard(own_toy.parent, rows))
    write_card(published["counts"], published["digests"])
    write_standard(own_toy.parent, [row | {"image": row["image"].replace(" ", "_")} for row in reversed(rows)])
    assert invoke("data", "verify", "ours").stdout.endswith("Version: published\n")

    first, second = (row for row in rows if row["image"] in ("red dog/0.png", other_row))
    first["image"], second["image"] = second["image"], first["image"]
    write_standard(own_toy.parent, rows)
    report = verified("ours")
    assert (report["counts"], report["version"]) == (published["counts"], None)
    assert "but the images' names, labels or splits differ" in report["warnings"][0]


def test_verify_says_how_much_the_card_knows(own_toy):
    published = verified(write_standard(own_toy.parent, toy_metadata()))
    write_card(published["counts"], {})
    assert "Version: published counts\nThe card has no digest" in invoke("data", "verify", "ours").stdout
    write_card(published["counts"], {"pairs": published["digests"]["pairs"]})
    assert verified("ours")["version"] == "published counts and pair lists"
    write_card(published["counts"], {"pairs": "another"})
    assert "but the pair lists differ" in verified("ours")["warnings"][0]


@needs_shared
@pytest.mark.parametrize("name", ["mit-states", "ut-zappos"])
def test_the_cards_describe_the_authors_archive(name):
    card = locations.published_cards()[name]
    assert card.archives["split"].checksum == f"sha256:{hashlib.sha256(ARCHIVE.read_bytes()).hexdigest()}"
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(".", filter="data")
    split = standard.read_standard(Path(card.archives["split"].inside))
    assert split.digests == card.digests.model_dump()
    assert locations.agrees(split.counts(), card.counts)
    stored = {portable_path(name).lower() for name in split.listed_as}
    assert len(stored) == len(split.images)
    assert not [name for name in stored if len(name) > 110 or re.search(r"[?:*|]", name)]


@needs_shared
def test_the_card_describes_cgqas_pair_lists():
    root = write_standard(Path("cgqa"), toy_metadata()[:1])
    for name in standard.PAIR_LISTS.values():
        shutil.copyfile(SPLITS / "cgqa-lists" / Path(name).name, root / name)
    shutil.copyfile(SPLITS / "cgqa/metadata_open_vocab_cgqa.t7", root / standard.METADATA)
    assert standard.read_standard(root).digests["pairs"] == locations.published_cards()["cgqa"].digests.pairs


def write_zappos(toy, top, last_dot):
    """Writes the toy as an archive of UT-Zappos' images, in which the red images' brand ends with a dot."""
    rows = []
    with zipfile.ZipFile(f"{top}.zip", "w") as archive:
        for number, row in enumerate(toy_metadata()):
            brand, dot = ("L.A.M.B", last_dot) if row["attr"] == "red" else ("Nike", "")
            archive.write(toy.parent / "images" / row["image"], f"{top}/Shoes/Heels/{brand}{dot}/{number}.png")
            rows.append(row | {"_image": f"Shoes/Heels/{brand}/{number}.png"})
    return write_standard(Path("ut-zap50k"), rows)


def test_the_square_edition_of_ut_zappos_is_named_and_never_completed(toy):
    write_zappos(toy, "ut-zap50k-images", "")
    split = write_zappos(toy, "ut-zap50k-images-square", "%2E")
    Path("data/downloads").mkdir(parents=True)
    Path("ut-zap50k-images.zip").rename("data/downloads/ut-zap50k-images.zip")
    message = r"images/Shoes/Heels/L\.A\.M\.B/0\.png.*images-square\.zip.*L\.A\.M\.B%2E.*Use ut-zap50k-images\.zip"
    with pytest.raises(UserError, match=f"ut-zap50k-{message}"):
        invoke("data", "fetch", "ut-zappos", "--from", split, "--from", "ut-zap50k-images-square.zip")

    shutil.unpack_archive("ut-zap50k-images-square.zip")
    Path("ut-zap50k-images-square").rename(split / "_images")
    split.rename("data/ut-zappos")
    for command in ("verify", "fetch"):
        with pytest.raises(UserError, match=message):
            invoke("data", command, "ut-zappos")


@pytest.mark.parametrize("on_windows", [False, True])
def test_names_that_windows_forbids_give_the_same_dataset(toy, monkeypatch, on_windows):
    rows = toy_metadata()
    new_names = {row["image"]: f"red cat/{name}" for row, name in zip(rows, AWKWARD_NAMES, strict=False)}
    with zipfile.ZipFile("images.zip", "w") as archive:
        for row in rows:
            source = toy.parent / "images" / row["image"]
            row["image"] = new_names.get(row["image"], row["image"])
            archive.write(source, f"release_dataset/images/{row['image']}")
    listed = standard.read_standard(write_standard(Path("split"), rows))

    monkeypatch.setattr(file_names, "NEEDS_PORTABLE_NAMES", on_windows)
    invoke("data", "fetch", "mit-states", "--from", "split", "--from", "images.zip")
    monkeypatch.setattr(file_names, "NEEDS_PORTABLE_NAMES", False)  # as if the folder were then copied to Linux
    report = verified("mit-states")
    assert (report["fingerprint"], report["digests"]) == (verified(toy)["fingerprint"], listed.digests)
    kept = {path.name for path in Path("data/mit-states/images/red_cat").iterdir()} & set(AWKWARD_NAMES)
    assert kept == (set() if on_windows else set(AWKWARD_NAMES))


@given(st.lists(st.text("aN. ?:*|<\t", min_size=1, max_size=100) | st.sampled_from(AWKWARD_NAMES), unique=True))
def test_portable_names_are_allowed_and_distinct(names):
    names = [name for name in names if name not in (".", "..")]
    portable = [portable_path(name) for name in names]
    assert len(set(portable)) == len(names)
    assert all(re.fullmatch(r"[\w.~ -]{0,79}[\w~-]", name) and portable_path(name) == name for name in portable)
