"""A damaged labels file is either read with all of its rows, or refused with the cause."""

import csv
import random
import re
from pathlib import Path

import pytest

from czsl_bench.data.labels_csv import read_aliases, read_labels
from czsl_bench.errors import UserError
from support import invoke, write

SPLIT = ["--output", "made/labels.csv"]


def with_notes(labels, notes):
    """`notes` are by line number."""
    lines = labels.read_text().splitlines()
    write(labels, "".join(f"{line},{({1: 'note'} | notes).get(n, '')}\n" for n, line in enumerate(lines, start=1)))


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        ({61: '"vintage look'}, "line 61: a quote opens a cell, and nothing closes it"),
        ({21: '"', 51: '"'}, "line 21: a quote opens a cell that includes the rows up to line 51"),
        ({21: '"', 22: '"'}, "line 21: .* up to line 22"),
        ({21: '"big', 40: '12" wide'}, "line 21: .* up to line 40"),
    ],
)
def test_a_quote_that_takes_in_rows_is_refused(own_toy, notes, message):
    with_notes(own_toy, notes)
    for command in (["verify", own_toy], ["split", own_toy, *SPLIT]):
        with pytest.raises(UserError, match=message):
            invoke("data", *command)


def test_notes_of_several_lines_stay_legal(own_toy):
    notes = ["faded,\nred, white, blue, and old", "other views:\nimages/red dog/0.png\nb.jpg", '12" wide\n\nor so']
    with_notes(own_toy, {5 + n: '"' + note.replace('"', '""') + '" ' for n, note in enumerate(notes)} | {9: '12" wide'})
    assert len(read_labels(own_toy).images) == 89
    invoke("data", "split", own_toy, *SPLIT)
    with open("made/labels.csv") as made:
        assert [row["note"] for row in csv.DictReader(made) if row["note"]] == [*notes, '12" wide']


def test_rows_sorted_above_the_header_are_refused():
    write("labels.csv", "a.jpg,red,cat,train\nimage,attr,obj,set\nz.jpg,red,cat,val\n")
    with pytest.raises(UserError, match="line 1: this row is above the header"):
        read_labels(Path("labels.csv"))


def test_a_comma_in_a_name_does_not_shift_the_labels():
    write("all.csv", "image,attr,obj,note\na.jpg,red, dark,cat,\nb.jpg,red,cat,\n")
    with pytest.raises(UserError, match="line 2: the row has 5 cells, but the header has 4 columns"):
        invoke("data", "split", "all.csv", *SPLIT)


ROWS = 6


def damaged_labels(chance):
    """Columns in any order, and up to four quotes, separators and line breaks put in or taken out."""
    separator, columns = chance.choice(",;\t"), ["image", "attr", "obj", "set", *["note"] * chance.randrange(3)]
    chance.shuffle(columns)
    notes = ["", "", "worn", f'"worn{separator} torn"', '"two\nlines"']
    rows = [
        {"image": f"photos/{row}.jpg", "attr": "dark red", "obj": "cat", "set": "train", "note": chance.choice(notes)}
        for row in range(ROWS)
    ]
    text = "".join(f"{separator.join(cells)}\n" for cells in [columns, *([row[c] for c in columns] for row in rows)])
    for _ in range(chance.randint(1, 4)):
        marks = [match.start() for match in re.finditer(f'["\n{separator}]', text)]
        mark = chance.choice(marks)
        at = chance.choice([mark, mark + 1, mark + 1, chance.randrange(len(text))])
        if chance.random() < 0.2:
            text = text[:mark] + text[mark + 1 :]
        else:
            text = text[:at] + chance.choice(['"', '"', '"', '"', '""', separator, "\n", "\r\n"]) + text[at:]
    return text


def test_a_damaged_file_is_read_with_every_row_or_refused_with_a_line():
    read = 0
    for seed in range(1500):
        text = damaged_labels(random.Random(seed))
        try:
            images = read_labels(write("labels.csv", text)).images
        except UserError as error:
            line = re.search(r"labels\.csv, line (\d+): ", str(error))
            assert line and int(line[1]) <= len(text.splitlines()), text
        else:
            assert len(images) == ROWS, text
            read += 1
    assert 100 < read < 1400


def test_quotes_in_aliases():
    def aliases(first, second):
        write("aliases.csv", f"name,words,note\ncat,kitten,{first}\ndog,puppy,{second}\n")
        return read_aliases(Path(), {"cat", "dog"})

    assert aliases('"young,\nsmall, and soft"', "") == {"cat": "kitten", "dog": "puppy"}
    for notes in (('"young', ""), ('"', '"')):
        with pytest.raises(UserError, match="line 2: a quote opens"):
            aliases(*notes)


def test_aliases_that_do_nothing_are_warned_of(own_toy):
    path = write(own_toy.with_name("aliases.csv"), "name,words\ndark gray,grey\ncat,kitten\n")
    warning = "1 name that the dataset lacks: dark gray. Did you mean 'dark grey'"
    assert warning in invoke("data", "verify", own_toy).stderr
    path.rename(path.with_suffix(".xlsx"))
    assert "aliases.xlsx is not read" in invoke("data", "verify", own_toy).stderr


def test_a_spreadsheet_is_named():
    write("photos/labels.xlsx", "").write_bytes(b"PK\3\4\xff")
    for command in (["verify", "photos/labels.xlsx"], ["verify", "photos"], ["split", "photos/labels.xlsx", *SPLIT]):
        with pytest.raises(UserError, match=r"is a spreadsheet \(.xlsx\).*CSV UTF-8"):
            invoke("data", *command)


def test_split_says_which_images_are_missing(own_toy):
    (own_toy.parent / "images/red dog/0.png").unlink()
    assert re.search("1 image missing.*images/red dog/0.png", invoke("data", "split", own_toy, *SPLIT).stderr)
    with pytest.raises(UserError, match="None of the images"):
        invoke("data", "split", own_toy.rename("labels.csv"), "--output", "other.csv")
    assert not Path("other.csv").exists()
