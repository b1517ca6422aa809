"""The TOML cards that describe methods and datasets."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from czsl_bench.config.settings import Protocol, Space
from czsl_bench.config.validation import AnyModel, Strict, validated
from czsl_bench.errors import UserError
from czsl_bench.files import read_toml


class Preset(Strict):
    authors: bool = False  # whether the paper's authors chose these settings for this dataset
    train: dict[str, Any] = Field(default_factory=dict)
    method: dict[str, Any] = Field(default_factory=dict)


class Published(Strict):
    source: str
    protocol: str
    figures: dict[str, float]  # under the keys of `table --format json`


class MethodCard(Strict):
    title: str = ""
    citation: str = ""  # as "Author, Author and Author, Title, Venue Year"
    authors: list[str] = Field(default_factory=list)  # their full names, for methods.bib
    bibtex: str = ""  # a whole entry, which methods.bib takes in place of one made from `citation`
    departures: list[str] = Field(default_factory=list)
    presets: dict[str, Preset] = Field(default_factory=dict)
    # By dataset: protocol.* keys, and the tables `train` and `method` for what the published run had beyond the preset.
    authors_protocol: dict[str, dict[str, Any]] = Field(default_factory=dict)
    still_differs: list[str] = Field(default_factory=list)  # from the published runs, even under authors_protocol
    space: Space = Space()
    published: dict[str, Published] = Field(default_factory=dict)

    @property
    def bibtex_key(self) -> str:
        found = re.match(r"\s*@\w+\s*\{\s*([^,\s{}]+)\s*,", self.bibtex)
        return found[1] if found else ""

    @model_validator(mode="after")
    def _valid_bibtex(self) -> "MethodCard":
        if self.bibtex and not self.bibtex_key:
            raise ValueError("bibtex must be one entry, which starts like @inproceedings{KEY,")
        return self

    @model_validator(mode="after")
    def _valid_protocols(self) -> "MethodCard":
        for dataset in self.authors_protocol:
            try:  # fine-tuning makes the views fresh unless the card sets them
                validated(Protocol, {"views": "fresh", **self.published_run(dataset)[0]}, f"authors_protocol.{dataset}")
            except UserError as error:
                raise ValueError(str(error)) from None
        return self

    def published_run(self, dataset: str) -> tuple[dict[str, Any], Preset]:
        """The authors' protocol, and their own settings beyond the preset."""
        protocol = dict(self.authors_protocol[dataset])
        own = {table: protocol.pop(table, {}) for table in ("train", "method")}
        return protocol, validated(Preset, own, f"authors_protocol.{dataset}")


class Archive(Strict):
    url: str
    mirrors: list[str] = Field(default_factory=list)  # addresses to try, in order, if `url` fails
    file: str = Field(pattern=r"^\w[\w.-]*$")  # its name under paths.data/downloads
    inside: str = ""  # the folder to take from it; by default the one in the standard layout
    to: Literal["", "images", "_images"] = ""
    by_hand: bool = False  # the address is a page for people
    checksum: str = ""  # of the file, as "sha256:..."
    # Similar archives that must not be used, each with a pattern for image folders that only that archive has.
    other_editions: dict[str, str] = Field(default_factory=dict)

    @field_validator("checksum")
    @classmethod
    def _names_its_algorithm(cls, checksum: str) -> str:
        if not re.fullmatch("|md5:[0-9a-f]{32}|sha1:[0-9a-f]{40}|sha256:[0-9a-f]{64}", checksum.lower()):
            raise ValueError("Write sha256:, sha1: or md5:, and then the whole digest in hexadecimal")
        return checksum.lower()


class SplitDigests(Strict):
    """The digests of a published split, as `data verify --json` prints them. An empty one is not compared."""

    pairs: str = ""  # of the three pair lists
    images: str = ""  # of every image's name, labels and split


class DatasetCard(Strict):
    title: str = ""
    citation: str = ""
    k: Literal[1, 3, 5] = 1
    path: str | None = None  # a labels CSV or a standard folder, relative to the card; by default paths.data/NAME
    generator: str | None = None  # "module:function", which draws the dataset into a folder
    version: int = 1  # of what the generator draws
    folder_names: list[str] = Field(default_factory=list)  # other names that its folder goes by
    protocol: dict[str, Any] = Field(default_factory=dict)
    aliases: dict[str, str] = Field(default_factory=dict)
    counts: dict[str, int] = Field(default_factory=dict)
    digests: SplitDigests = SplitDigests()
    other_versions: dict[str, dict[str, int]] = Field(default_factory=dict)
    archives: dict[str, Archive] = Field(default_factory=dict)
    split_of: str = ""  # the dataset whose images this splits anew, and whose presets it starts from
    rename: Literal["", "underscores", "by-pair"] = ""


def read_card(kind: type[AnyModel], path: Path) -> AnyModel:
    return validated(kind, read_toml(path), str(path))
