import csv
import json
import os
import pickle
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from czsl_bench.config.settings import Paths
from czsl_bench.data import csv_files, locations, splitter, standard
from czsl_bench.data.labels_csv import read_labels
from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from support import SHARED, invoke, needs_shared, plan, toy_rows, train, write, write_standard


def verified(dataset):
    report = json.loads(invoke("data", "verify", dataset, "--json").stdout)
    del report["digests"]  # they follow the images' names, which differ between the layouts
    return report


def metadata():
    return [
        {"image": image.removeprefix("images/"), "attr": a, "obj": o, "set": part}
        for image, a, o, part, *_ in toy_rows()
    ]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.replace(",", "\t").replace("\n", "\r"),
        lambda text: "My photos, 2026\n,,,\n\n" + text.replace("\n", "\n\n,,,\n"),
        lambda text: text.replace("image,attr,obj,set", " Image ,ATTR, Obj,Set").replace(",", " , "),
        lambda text: re.sub(",.*", lambda cells: cells[0].upper().replace(" ", "\xa0 "), text),
        lambda text: text.replace(",red,", ",red\0,", 1).replace(",red,", ",\u200bred,", 1),
        lambda text: text.replace("/", "\\").replace("images", ".\\images"),
        lambda text: "".join(f'{number},{line},"a, b"\n' for number, line in enumerate(text.splitlines())),
        lambda text: text.replace(",val", ",Validation") + text.splitlines()[0],
    ],
)
def test_labels_as_people_save_them(own_toy, saved):
    clean = verified(own_toy)
    write(own_toy, saved(own_toy.read_text()))
    assert verified(own_toy) == clean


@pytest.mark.parametrize("label", ["NA", "null"])
def test_a_label_like_a_missing_value_is_kept_and_named(own_toy, label):
    write(own_toy, own_toy.read_text().replace(",red,", f",{label},"))
    report = verified(own_toy)
    assert report["counts"]["images"] == 89 and f"'{label.lower()}' is taken as a name" in report["warnings"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(",set", ",part"), "no column 'set'.*data split"),
        (lambda text: text.replace(",train", ",NA", 1), "line 7: the set is 'NA'"),
        (lambda text: text.replace(",red,", ",,", 1), "line 2: 'attr' is empty"),
        (lambda text: text.replace(",red,", ",red, dark,", 1), "line 2: the row has 5 cells"),
        (lambda text: text.replace(",red,", ',"red,', 1), "quote"),
        (lambda text: text.splitlines()[0], "no rows"),
        (lambda text: text + "images/gone.png,red,dog,train\n", "missing or unreadable.*images/gone.png"),
        (lambda text: text + "labels.csv,red,dog,train\n", r"Cannot read the image .*labels\.csv"),
        (lambda text: text + "./images/red dog/0.png,red,dog,test\n", "in two splits: images/red dog/0.png"),
        (lambda text: re.sub(r"(red,cat|blue,fox),val", r"\1,test", text), "val split has no image of an unseen"),
        (lambda text: re.sub(r".*(?<!green,dog)(?<!grey,owl),test\n", "", text), "test split has no image of a seen"),
    ],
)
def test_refusals(own_toy, change, message):
    write(own_toy, change(own_toy.read_text()))
    with pytest.raises(UserError, match=message):
        verified(own_toy)


def test_too_many_rows_are_refused(own_toy):
    write(own_toy, "image,attr,obj,set\n" + "a\n" * (csv_files.MAX_ROWS + 1))
    with pytest.raises(UserError, match="5,000,000 rows"):
        read_labels(own_toy)


def test_warnings(own_toy):
    folder, rows = own_toy.parent, metadata()
    (folder / "images/red dog/4.png").write_bytes((folder / "images/red dog/0.png").read_bytes())
    rows[0]["set"] = "test"
    lists = {
        part: sorted({(r["attr"], r["obj"]) for r in rows if r["set"] == part}) for part in ("train", "val", "test")
    }
    lists["val"].append(("pink", "cat"))
    assert verified(write_standard(folder, rows, lists))["warnings"] == [
        "2 files with identical pixels in two splits: images/red dog/0.png, images/red dog/4.png.",
        "1 val pair without images: pink cat.",
        "1 attribute never trained: pink.",
        "1 unseen pair shared by val and test: red cat.",
    ]


def test_the_standard_layout_in_both_forms_equals_the_csv(own_toy):
    clean, folder = verified(own_toy), own_toy.parent
    rows = [{**row, "_image": f"shoes/{row['image']}"} for row in metadata()]
    write_standard(folder, rows)
    left_out = [{**rows[0], "attr": "NA"}, {**rows[0], "set": "NA"}, {**rows[0], "obj": "unlisted"}]
    torch.save(rows + left_out, folder / standard.METADATA)
    assert verified(folder) == clean
    for pair in (folder / "images").iterdir():
        pair.rename(pair.with_name(pair.name.replace(" ", "_")))
    assert verified(folder) == clean
    (folder / "_images").mkdir()
    for pair in (folder / "images").iterdir():
        os.renames(pair, folder / "_images" / "shoes" / " ".join(pair.name.split("_")))
    assert verified(folder) == clean


def test_a_known_version_may_have_an_image_in_two_splits(own_toy):
    write(own_toy, own_toy.read_text() + "images/red dog/0.png,red,dog,test\n")
    write("datasets/ours.toml", 'path = "../toy"\n[counts]\nimages = 90\n')
    assert verified("ours")["version"] == "published counts"
    assert "in two splits" in verified("ours")["warnings"][0]
    write("datasets/ours.toml", 'path = "../toy"\n[counts]\nimages = 5\n[other_versions.earlier]\nimages = 90\n')
    assert verified("ours")["version"] == "earlier"


def test_the_earlier_cgqa_is_told_apart(own_toy):
    rows = [row for row in metadata() if row["attr"] != "dark grey" or row["obj"] != "owl"]
    lists = {
        part: sorted({(r["attr"], r["obj"]) for r in rows if r["set"] == part}) for part in ("train", "val", "test")
    }
    lists["train"] += [(f"a{n % 449}", f"o{n % 866}") for n in range(6963 - 12)]
    report = verified(write_standard(own_toy.parent, rows, lists))
    assert (report["version"], report["published"]["attrs"]) == ("earlier", 453)


def test_a_dataset_from_a_package(own_toy, tmp_path, monkeypatch):
    write("site/lab_data/__init__.py", "raise SystemExit")
    write("site/lab_data/pets.toml", f'path = "{own_toy}"\nk = 3\n')
    write("site/lab-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lab\nVersion: 1\n")
    write("site/lab-1.dist-info/entry_points.txt", "[czsl_bench.datasets]\npets = lab_data\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert verified("pets") == verified(own_toy)


@pytest.mark.parametrize(
    "text",
    [
        "old car\nnew bus\n",
        "\ufeffOld  Car \r\n\r\nnew\tbus",
        "old+car\nnew + bus\n",
        "Two words\nattr;obj\nold;car\n;\nnew;bus\n",
        "attr obj\nold car\nattr obj\nnew bus\n",
        'sep=,\nMy list of pairs\n""\nold car,\nnew bus,\n',
        "old+car;\nnew+bus;\n",
        "Pairs for training\n\nold car\nnew bus\n",
    ],
)
def test_pair_lists_as_people_save_them(text):
    assert list(standard.read_pairs(write("pairs.txt", text))) == [("old", "car"), ("new", "bus")]


def test_a_line_that_is_no_pair_is_refused():
    for text in ("old car\nvery old bus\nnew bus\n", "very old bus\nold car\nnew bus\n"):
        with pytest.raises(UserError, match="'very old bus' is not a pair"):
            standard.read_pairs(write("pairs.txt", text))


@pytest.mark.parametrize("above", [1, 2, 3])
def test_pairs_above_a_header_do_not_vanish(own_toy, above):
    clean, folder = verified(own_toy), write_standard(own_toy.parent, metadata())
    lines = (path := folder / standard.PAIR_LISTS["train"]).read_text().splitlines()
    write(path, "\n".join([*lines[:above], "attr+obj", *lines[above:]]))
    assert verified(folder) == clean


@pytest.mark.parametrize(
    ("title", "line"), [("Train+pairs", 1), ("Red+pairs\n", 1), ("Train+pairs\nattr+obj", 1), ("Some+more", 4)]
)
def test_a_title_of_two_words_is_no_pair(own_toy, title, line):
    folder = write_standard(own_toy.parent, metadata())
    lines = (path := folder / standard.PAIR_LISTS["train"]).read_text().splitlines()
    write(path, "\n".join([*lines[: line - 1], title, *lines[line - 1 :]]))
    with pytest.raises(UserError, match=f"train_pairs.txt, line {line}: .* Start a title with #"):
        verified(folder)


@pytest.mark.parametrize("place", ["images", "images/ut-zap50k-images", "_images/ut-zap50k-images"])
def test_an_archive_that_was_unpacked_as_it_is(own_toy, place):
    clean, root = verified(own_toy), own_toy.parent
    (root / "images").rename("Shoes")
    (root / place).mkdir(parents=True)
    Path("Shoes").rename(root / place / "Shoes")
    rows = [
        row | {"image": f"renamed/{number}.png", "_image": f"Shoes/{row['image']}"}
        for number, row in enumerate(metadata())
    ]
    assert verified(write_standard(root, rows)) == clean


@pytest.mark.parametrize("missing", ["NA", "n/a", ""])
def test_partial_labels_are_refused_as_such(own_toy, missing):
    write(own_toy, own_toy.read_text().replace(",red,dog,train", f",{missing},dog,train"))
    with pytest.raises(UserError, match="Partial labels are not supported"):
        verified(own_toy)


def test_equal_pixels_count_as_equal_bytes_do(own_toy):
    lines = own_toy.read_text().splitlines()
    for image, *_ in toy_rows():
        Image.open(own_toy.parent / image).save((own_toy.parent / image).with_suffix(".bmp"))
    twins = [line.replace(".png", ".bmp") for line in lines[1:]]
    both = write(own_toy.with_name("both.csv"), "\n".join(lines + twins))
    invoke("data", "split", both, "--output", made := own_toy.with_name("made.csv"))
    with made.open() as file:
        parts = {row["image"]: row["set"] for row in csv.DictReader(file)}
    assert all(part == parts[image.replace(".png", ".bmp")] for image, part in parts.items())
    write(own_toy, "\n".join([*lines, "images/red dog/4.bmp,red,dog,train"]))
    assert "2 files with identical pixels in two splits" in verified(own_toy)["warnings"][0]


def test_an_image_of_16_bits_whose_values_fit_8_is_refused(own_toy):
    image = own_toy.parent / "images/red dog/0.png"
    Image.fromarray(np.full((8, 8), 5000, "u2")).save(image)
    assert not verified(own_toy)["warnings"]
    Image.fromarray(np.full((8, 8), 250, "u2")).save(image)
    with pytest.raises(UserError, match=r"unclear whether 255 or 65,535 is white.*red dog/0\.png"):
        plan("compcos", own_toy)


def test_training_images_that_also_show_an_unseen_pair_are_counted_in_the_record(own_toy):
    header, *lines = own_toy.read_text().splitlines()
    lines = [line + (",green" if line.endswith(",red,dog,train") else ",") for line in lines]
    write(own_toy, "\n".join([f"{header},also", *lines]))
    assert train("compcos", own_toy)[0][1]["marks"]["unseen_in_training"] == 3


def test_metadata_with_numpys_strings(own_toy):
    clean, folder = verified(own_toy), write_standard(own_toy.parent, metadata())
    rows = [{key: np.str_(text) for key, text in row.items()} | {"id": np.int64(1)} for row in metadata()]
    torch.save(rows, folder / standard.METADATA)
    assert verified(folder) == clean
    torch.save([{**rows[0], "box": np.zeros(4)}], folder / standard.METADATA)
    with pytest.raises(UserError, match=r"refused: it needs numpy\."):
        verified(folder)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("save", [torch.save, lambda rows, path: path.write_bytes(pickle.dumps(rows, 2))])
def test_metadata_that_needs_unsafe_unpickling_is_refused(save, tmp_path):
    save([Trap()], tmp_path / "bad.t7")
    with pytest.raises(UserError, match="refused"):
        standard.read_metadata(tmp_path / "bad.t7")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", ["mit-states", "ut-zappos", "vaw-czsl", "cgqa"])
def test_a_folder_of_any_name_is_known_by_its_published_counts(own_toy, name):
    counts = registry.dataset_card(registry.datasets()[name][0]).counts
    attrs, objs = counts["attrs"], counts["objs"]
    everything = [(step % attrs, (step + lap) % objs) for lap in range(objs) for step in range(max(attrs, objs))]
    pairs = [(f"a{attr}", f"o{obj}") for attr, obj in dict.fromkeys(everything)][: counts["train_pairs"]]
    rows = [{"image": "red dog/0.png", "attr": "a0", "obj": "o0", "set": "train"}]
    root = write_standard(own_toy.parent, rows, {"train": pairs, "val": pairs[:1], "test": pairs[:1]})
    assert locations.read_split(locations.locate(str(root), Paths()))[0].name == name


@needs_shared
@pytest.mark.parametrize("name", ["mit-states", "ut-zappos", "vaw-czsl", "cgqa", "cgqa-lists"])
def test_published_lists_have_their_published_counts(name):
    folder = SHARED / "data" / "splits" / name
    published = registry.dataset_card(registry.datasets()[name.removesuffix("-lists")][0]).counts
    lists = {path.name.split("_")[0]: set(standard.read_pairs(path)) for path in folder.rglob("*_pairs.txt")}
    everything = set.union(*lists.values())
    found = {
        "attrs": len({a for a, _ in everything}),
        "objs": len({o for _, o in everything}),
        "train_pairs": len(lists["train"]),
    }
    for part in {"val", "test"} & lists.keys():
        found |= {
            f"{part}_seen_pairs": len(lists[part] & lists["train"]),
            f"{part}_unseen_pairs": len(lists[part] - lists["train"]),
        }
    assert found.items() <= published.items()


@needs_shared
def test_real_metadata_and_photos():
    assert len(standard.read_metadata(SHARED / "data/splits/cgqa/metadata_open_vocab_cgqa.t7")) == 39_298
    counts = read_labels(SHARED / "data/fashion/labels.csv").counts()
    assert [counts[key] for key in ("train_pairs", "train_images", "val_unseen_pairs", "test_images")] == [
        146,
        2494,
        20,
        1437,
    ]


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.booleans())
def test_splits_are_valid_and_keep_groups_together(seed, mixed_groups):
    generator = np.random.default_rng(seed)
    labels = [
        (f"a{a}", f"o{o}") for a, o in zip(generator.integers(5, size=300), generator.geometric(0.3, 300), strict=True)
    ]
    units = [
        str(row // 2) if mixed_groups and row < 40 else f"{pair}{generator.integers(12)}"
        for row, pair in enumerate(labels)
    ]
    parts = splitter.assign(labels, units, splitter.Shares(), seed)
    pairs = defaultdict(set)
    for pair, part in zip(labels, parts, strict=True):
        pairs[part].add(pair)
    assert {word for pair in pairs["train"] for word in pair} == {word for pair in labels for word in pair}
    assert all(pairs[part] & pairs["train"] and pairs[part] - pairs["train"] for part in ("val", "test"))
    assert len(set(zip(units, parts, strict=True))) == len(set(units))
    assert splitter.assign(labels[::-1], units[::-1], splitter.Shares(), seed) == parts[::-1]


def test_split_then_verify(own_toy):
    rows = [f"{image};{a};{o};{a}{o}{int(image[-5]) // 2};=cmd()" for image, a, o, *_ in toy_rows()]
    write(own_toy, "\n".join(["Image;Attr;Obj;Product;Note", *rows]))
    arguments = ["data", "split", own_toy, "--output", "made/labels.csv", "--group", "product"]
    invoke(*arguments), invoke(*arguments)
    assert verified("made/labels.csv")["warnings"] == []
    made = list(csv.DictReader(Path("made/labels.csv").read_text().splitlines()))
    assert len({(row["Product"], row["set"]) for row in made}) == len({row["Product"] for row in made})
    assert {row["Note"] for row in made} == {"'=cmd()"}
    with pytest.raises(UserError, match="--force"):
        invoke(*arguments, "--seed", 1)


def test_an_impossible_split_says_why():
    with pytest.raises(UserError, match="No valid split"):
        splitter.assign([("a", "x"), ("b", "y")] * 5, list("0123456789"), splitter.Shares(), 0)
