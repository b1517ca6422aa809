"""Word vectors."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from czsl_bench.data.word_vectors import name_vectors, read_vectors
from czsl_bench.errors import UserError
from czsl_bench.names import as_words
from support import write

WORDS = {"Red": [9, 9], "red": [1, 2], "Dark": [3, 6], "car": [5, 0]}


LINES = "".join(f"{word} {x} {y}\n" for word, (x, y) in WORDS.items())


BINARY = b"4 2\n" + b"".join(word.encode() + b" " + np.array(v, "<f4").tobytes() + b"\n" for word, v in WORDS.items())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("glove.txt", f"red . . 7 7\n{LINES}".encode()),
        ("fasttext.vec", f"\ufeff4 2\n{LINES}".replace("\n", " \r\n").encode()),
        ("word2vec.bin", BINARY),
        ("word2vec.bin.gz", gzip.compress(BINARY)),
    ],
)
def test_vector_formats_aliases_and_concatenation(name, content):
    Path(name).write_bytes(content)
    vectors = name_vectors([name, "random", name], ["red", "dark_red", "auto"], {"auto": "red car"}, Path(), None)
    assert vectors.shape == (3, 304)
    assert vectors[:, :2].tolist() == vectors[:, -2:].tolist() == [[1, 2], [2, 4], [3, 1]]


def test_all_names_without_a_vector_are_listed():
    write("glove.txt", LINES)
    with pytest.raises(UserError, match=r"(?s)2 names: pink, old car \(old\).*aliases\.csv"):
        name_vectors(["glove.txt"], ["red", "pink", "old car"], {}, Path(), None)


def test_a_file_in_another_format_is_suspected():
    write("glove.txt", LINES.replace(" ", ","))
    with pytest.raises(UserError, match="Check its format"):
        name_vectors(["glove.txt"], ["red"], {}, Path(), None)


def test_one_rule_from_names_to_words():
    names = ["in_the_air", "Boots.Knee.High", "St. Bernard", "2.5_inch", "Mid-Calf", "_"]
    assert list(map(as_words, names)) == ["in the air", "boots knee high", "st bernard", "2.5 inch", "mid-calf", "_"]
    write("glove.txt", f"{LINES}u.s. 7 7\nu 0 0\ns 0 0\nred-car 8 8\n")
    vectors = name_vectors(["glove.txt"], ["dark.red", "dark-red", "u.s._car", "dark.red-car"], {}, Path(), None)
    assert vectors.tolist() == [[2, 4], [2, 4], [6, 3.5], [5.5, 7]]


def test_a_binary_file_of_several_blocks():
    values = np.random.default_rng(0).random((2000, 300), dtype="f4")
    content = b"2000 300\n" + b"".join(b"w%d " % number + row.tobytes() for number, row in enumerate(values))
    Path("a.bin").write_bytes(content)
    words = [f"w{number}" for number in range(2000)]
    assert np.array_equal(list(read_vectors(Path("a.bin"), words).values()), values)
    Path("a.bin").write_bytes(content[:-4])
    with pytest.raises(UserError, match="ends early"):
        read_vectors(Path("a.bin"), words[-1:])
