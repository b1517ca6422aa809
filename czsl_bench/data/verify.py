"""Checks a dataset. A fault raises UserError, and anything that is only doubtful gives a warning."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from czsl_bench.config.cards import DatasetCard
from czsl_bench.data.csv_files import tidy
from czsl_bench.data.dataset import Dataset
from czsl_bench.data.duplicates import decoded_keys
from czsl_bench.data.locations import agrees
from czsl_bench.data.split import SPLITS, Split
from czsl_bench.errors import UserError, closest, list_names, pluralize

_LIKE_A_MISSING_VALUE = {"na", "n/a", "#n/a", "nan", "null", "none"}


def version(dataset: Dataset, card: DatasetCard) -> str | None:
    """Returns "published" if the dataset matches its card, the name of another known version, or None."""
    counts = dataset.split.counts()
    if agrees(counts, card.counts) and not _differences(dataset.split, card):
        return "published"
    return next((name for name, known in card.other_versions.items() if agrees(counts, known)), None)


def version_for_users(dataset: Dataset, card: DatasetCard) -> str | None:
    """Like `version`, but it says "published" only if the images' names, labels and splits were compared."""
    found = version(dataset, card)
    if found != "published" or card.digests.images:
        return found
    return "published counts and pair lists" if card.digests.pairs else "published counts"


def _differences(split: Split, card: DatasetCard) -> list[str]:
    subjects = {"pairs": "the pair lists", "images": "the images' names, labels or splits"}
    published = card.digests.model_dump()
    return [subject for key, subject in subjects.items() if published[key] and published[key] != split.digests[key]]


def checks(dataset: Dataset, card: DatasetCard, decode: bool = False) -> list[str]:
    """Returns the warnings, and raises UserError for any fault. `decode` compares images by pixels instead of bytes."""
    split = dataset.split
    known_version = version(dataset, card)
    faults = list(_partial_labels(split)) or list(_split_faults(split))
    warnings = []
    for split_name in SPLITS:
        rows = split.rows(split_name)
        if len(strays := rows[split.groups(split.labels[rows], split_name) < 0]):
            examples = list_names(sorted(split.images[strays]))
            message = f"Some {split_name} images have a pair that is only in another split's list: {examples}."
            if known_version and split_name != "train":
                warnings.append(f"{message} As published, these {len(strays)} are always wrong in the closed world.")
            else:
                faults.append(message)
    shared = _in_two_splits(np.unique(split.images.astype(str), return_inverse=True)[1], split.split_indices)
    if shared.any():
        names = sorted(set(split.images[shared]))
        message = f"{pluralize(len(names), 'image')} in two splits: {list_names(names)}."
        if known_version:
            warnings.append(f"{message} The split has its published counts, so it is used as it is.")
        else:
            faults.append(f"{message} Keep each in one.")
    if faults:
        raise UserError(f"The dataset {dataset.name} is refused:\n" + "\n".join(f"- {fault}" for fault in faults))

    if card.counts and known_version is None:
        if agrees(split.counts(), card.counts):
            cause = f"The counts are the published ones, but {' and '.join(_differences(split, card))} differ"
        else:
            cause = "The counts are not the published ones"
        warnings.append(f"{cause}, so results cannot be compared with published results.")
    elif card.counts and known_version != "published":
        warnings.append(f"This is the {known_version} version, whose results differ from those of the current one.")
    keys, content = (decoded_keys(dataset), "pixels") if decode else (dataset.keys, "bytes")
    if copies := sorted(set(split.images[_in_two_splits(keys, split.split_indices) & ~shared])):
        warnings.append(
            f"{pluralize(len(copies), 'file')} with identical {content} in two splits: {list_names(copies)}."
        )
    return [*warnings, *_warnings(split), *_unused_aliases(dataset, card)]


def _unused_aliases(dataset: Dataset, card: DatasetCard) -> Iterator[str]:
    names = {*dataset.split.attrs, *dataset.split.objs}
    of_other_versions = {tidy(name) for name in card.aliases} if card.counts else set()
    if unused := sorted(dataset.aliases.keys() - names - of_other_versions):
        match = closest(unused[0], names)
        hint = f" Did you mean '{match}' for '{unused[0]}'?" if match else ""
        yield f"The aliases have {pluralize(len(unused), 'name')} that the dataset lacks: {list_names(unused)}.{hint}"


def _in_two_splits(identities: np.ndarray, split_indices: np.ndarray) -> np.ndarray:
    return np.sum([np.isin(identities, identities[split_indices == index]) for index in range(len(SPLITS))], axis=0) > 1


def _pairs(split: Split, codes: np.ndarray) -> str:
    return list_names(" ".join(pair) for pair in split.names(codes))


def _partial_labels(split: Split) -> Iterator[str]:
    """Yields a fault for each name, such as NA, that looks like a missing label and occurs only in train."""
    pairs = split.decode(split.labels)
    train = split.rows("train")
    for side, (kind, names) in enumerate((("attribute", split.attrs), ("object", split.objs))):
        for index in np.setdiff1d(pairs[train, side], np.delete(pairs[:, side], train)):
            if names[index] in _LIKE_A_MISSING_VALUE:
                images = pluralize(int((pairs[:, side] == index).sum()), "training image")
                yield (
                    f"The {kind} is '{names[index]}' for {images}. Partial labels are not supported: give each image "
                    "both labels, or remove those rows."
                )


def _split_faults(split: Split) -> Iterator[str]:
    if len(split.rows("train")) < 2 or len(split.seen) < 2:
        yield "The train split has fewer than two images or pairs. Add some, or use `czsl-bench data split`."
    for split_name in SPLITS:
        rows = split.rows(split_name)
        seen = np.isin(split.labels[rows], split.seen)
        for kind, present in (("seen", seen.any()), ("unseen", not seen.all())):
            if split_name != "train" and not present:
                yield (
                    f"The {split_name} split has no image of {'an' if kind == 'unseen' else 'a'} {kind} pair, so it "
                    "has no AUC. `czsl-bench data split` makes a valid split."
                )


def _warnings(split: Split) -> Iterator[str]:
    for split_name in SPLITS:
        if len(empty := np.setdiff1d(split.pairs[split_name], split.labels[split.rows(split_name)])):
            yield f"{pluralize(len(empty), f'{split_name} pair')} without images: {_pairs(split, empty)}."
    trained = split.decode(np.unique(split.labels[split.rows("train")]))
    for kind, names, indices in (("attribute", split.attrs, trained[:, 0]), ("object", split.objs, trained[:, 1])):
        if untrained := [names[index] for index in np.setdiff1d(np.arange(len(names)), indices)]:
            yield f"{pluralize(len(untrained), kind)} never trained: {list_names(untrained)}."
        if odd := sorted(_LIKE_A_MISSING_VALUE.intersection(names)):
            yield f"The {kind} '{odd[0]}' is taken as a name. If it marks a missing label, remove its rows."
    if len(both := np.intersect1d(split.unseen("closed", "val"), split.unseen("closed", "test"))):
        yield f"{pluralize(len(both), 'unseen pair')} shared by val and test: {_pairs(split, both)}."
    rows = Counter(zip(split.split_indices.tolist(), split.images, split.labels.tolist(), strict=True))
    if repeated := sorted({image for (_, image, _), times in rows.items() if times > 1}):
        yield f"{pluralize(len(repeated), 'image')} listed more than once in one split: {list_names(repeated)}."
    if split.also is not None:
        train = split.rows("train")
        also = split.also[train] * len(split.objs) + split.labels[train, None] % len(split.objs)
        if len(leaked := np.intersect1d(also, split.unseen("closed", "val", "test"))):
            yield (
                f"According to the 'also' column, training images show {pluralize(len(leaked), 'unseen pair')}: "
                f"{_pairs(split, leaked)}."
            )
