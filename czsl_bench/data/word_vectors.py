"""Reads the word vectors for the names of attributes and objects."""

import gzip
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch

from czsl_bench import draws
from czsl_bench.api import TextEncoder
from czsl_bench.errors import UserError, pluralize
from czsl_bench.names import as_words

# Where `data fetch` puts the published vectors, under paths.data.
PUBLISHED = {
    "glove": Path("glove", "glove.6B.300d.txt"),
    "fasttext": Path("fasttext", "cc.en.300.vec"),
    "word2vec": Path("word2vec", "GoogleNews-vectors-negative300.bin"),
}
_RANDOM_WIDTH = 300
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")
_LONGEST_LINE = 1 << 20


def name_vectors(
    sources: Sequence[str],
    names: Sequence[str],
    aliases: Mapping[str, str],
    data: Path,
    text_encoder: Callable[[], TextEncoder],
) -> np.ndarray:
    """Returns the [names, width] float32 vectors. The vectors of several sources are concatenated."""
    terms = {name: re.findall(r"[^ _]+", aliases.get(name, name)) or [name] for name in names}
    spelt = {term for parts in terms.values() for term in parts}
    wanted = spelt.union(*(as_words(term).split() for term in spelt), _words_in((), list(spelt)))
    blocks, complaints = [], []
    for source in sources:
        if source == "random":
            keys = torch.tensor([draws.key_of("word", name) for name in names])
            blocks.append((2 * draws.uniform(keys, _RANDOM_WIDTH) - 1).numpy() * 0.65)  # about GloVe's spread
        elif source == "backbone":
            blocks.append(_encoded(text_encoder(), names))
        else:
            path = _vectors_file(source, data)
            vectors = read_vectors(path, wanted)
            words = {name: _words_in(vectors, parts) for name, parts in terms.items()}
            lacking = {name: [word for word in parts if word not in vectors] for name, parts in words.items()}
            listed = [
                name if absent == [name] else f"{name} ({', '.join(absent)})"
                for name, absent in lacking.items()
                if absent
            ]
            if listed:
                complaints.append(f"{path} has no vector for {pluralize(len(listed), 'name')}: {', '.join(listed)}.")
                if not vectors:
                    complaints.append("Check its format: a line holds a word and its numbers, with spaces between.")
            else:
                blocks.append(np.stack([np.mean([vectors[word] for word in words[name]], axis=0) for name in names]))
    if complaints:
        raise UserError(
            "\n".join(complaints)
            + "\nGive other words for each of these names in an aliases.csv (columns: name, words) in the "
            "dataset's folder, or change protocol.words."
        )
    return np.concatenate(blocks, axis=1).astype(np.float32)


def _words_in(known: Collection[str], terms: Sequence[str]) -> list[str]:
    """Splits terms into words with `as_words`. A term in `known`, such as "u.s.", stays whole.

    A word with hyphens that is not in `known`, such as "mid-calf", is split at them.
    """
    words = [word for term in terms for word in ([term] if term in known else as_words(term).split())]
    return [part for word in words for part in ([word] if word in known else re.findall("[^-]+", word) or [word])]


@torch.no_grad()
def _encoded(text: TextEncoder, names: Sequence[str]) -> np.ndarray:
    tokens = [text.token_vectors(as_words(name), opening=True) for name in names]
    return torch.cat([text.encode(name[None], torch.tensor([len(name)])) for name in tokens]).numpy()


def _vectors_file(source: str, data: Path) -> Path:
    name = source.lower()
    path = data / PUBLISHED[name] if name in PUBLISHED else Path(source).expanduser()
    if path.is_file():
        return path
    if name in PUBLISHED:
        raise UserError(
            f"The {name} vectors are not at {path}. "
            f"Get them with `czsl-bench data fetch {name}`, or set protocol.words to a vectors file."
        )
    raise UserError(
        f"There is no vectors file {path}. "
        f"Set protocol.words to {', '.join(PUBLISHED)}, random, backbone, a file's path, or a list of those."
    )


def read_vectors(path: Path, wanted: Collection[str]) -> dict[str, np.ndarray]:
    """Returns the vectors of the `wanted` lower-case words from a GloVe, word2vec or fastText file.

    An entry with capital letters is used only if the file has no lower-case entry for the word.
    """
    keys = {word.encode(): word for word in wanted}
    vectors: dict[str, np.ndarray] = {}
    exact: set[bytes] = set()
    binary = ".bin" in path.suffixes
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if file.read(4) == _FASTTEXT_MODEL:
                raise UserError(f"{path} is a fastText model, not a list of vectors. Use its .vec file.")
            file.seek(0)
            for word, values in _binary_entries(file) if binary else _text_entries(file):  # type: ignore[arg-type]
                key = word.lower()
                if key in keys and key not in exact and (key == word or keys[key] not in vectors):
                    vector = np.frombuffer(values, "<f4") if binary else _numbers(values)
                    if vector is not None:
                        vectors[keys[key]] = vector.astype(np.float64)
                        if key == word:
                            exact.add(key)
                        if len(exact) == len(keys):
                            break
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"Cannot read the word vectors in {path} ({error}). Get the file again.") from None
    if len({len(vector) for vector in vectors.values()}) > 1 or not all(np.isfinite(v).all() for v in vectors.values()):
        raise UserError(f"The vectors in {path} differ in width or are not finite: the file is damaged. Get it again.")
    return vectors


def _numbers(values: bytes) -> np.ndarray | None:
    """Parses a vector. Returns None for word2vec's header line, and for GloVe's phrases that contain spaces."""
    try:
        vector = np.array(values.split(), dtype=np.float32)
    except ValueError:
        return None
    return vector if len(vector) > 1 else None


def _text_entries(file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    while line := file.readline(_LONGEST_LINE):
        cells = line.removeprefix(b"\xef\xbb\xbf").split(maxsplit=1)
        if len(cells) == 2:
            yield cells[0], cells[1]


def _binary_entries(file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    entries, width = map(int, file.readline(100).split())
    length = 4 * width
    block = b""
    start = 0
    for _ in range(entries):
        while (space := block.find(b" ", start)) < 0 or space + length >= len(block):
            more = file.read(_LONGEST_LINE)
            if len(block) - start > _LONGEST_LINE or not more:
                raise EOFError("it ends early")
            block = block[start:] + more
            start = 0
        end = space + 1 + length
        yield block[start:space].lstrip(b"\n"), block[space + 1 : end]
        start = end
