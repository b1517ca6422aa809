"""Writes the notes under a table. A note appears only if it distinguishes the rows or gives a warning."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from czsl_bench.errors import list_names
from czsl_bench.records.result_set import Key, ResultSet, grouped
from czsl_bench.reporting.columns import COSTS
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.layout.blocks import Entry, contrast
from czsl_bench.reporting.layout.slots import Slot
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.marks import MARKS, val_rank_remark
from czsl_bench.reporting.tables import Cell, Style

_MAX_NAMED = 2  # a note names this many experiments of one method, and gives only the count of more


class Place(NamedTuple):
    """Where a table shows an experiment."""

    method: str
    row: str
    block: str  # the block's label in brackets, or empty for the first block
    dataset: str


Places = Mapping[ResultSet, Place]


def name_experiments(results: Iterable[ResultSet], places: Places) -> str:
    """Returns the shortest phrase that distinguishes these experiments from the others in the table."""
    meant = [places[result] for result in results]
    if len(meant) == len(places) > 1:
        return "Every experiment"
    by_dataset = Counter(place.dataset for place in places.values())
    datasets = Counter(place.dataset for place in meant)
    if len(meant) > len(datasets) and all(by_dataset[dataset] == number for dataset, number in datasets.items()):
        return f"Every experiment on {join_names(list(datasets))}"
    by_method = grouped(places.values(), lambda place: place.method)
    names = []
    for method, own in grouped(meant, lambda place: place.method).items():
        rows = _rows(own, by_method[method])
        if len(own) == len(by_method[method]):
            names.append(method)
        elif len(rows) > _MAX_NAMED:
            names.append(f"{len(own)} of {method}'s {len(by_method[method])} experiments")
        else:
            names += rows
    return join_names(names)


def _rows(meant: Sequence[Place], all_of_method: Sequence[Place]) -> list[str]:
    """Returns each row's name. The block and the datasets are added if only some of them are meant."""
    names = []
    for row, own in grouped(meant, lambda place: place.row).items():
        same_name = [place for place in all_of_method if place.row == row]
        if len(own) == len(same_name):
            names.append(row)
            continue
        for block, in_block in grouped(own, lambda place: place.block).items():
            whole = len(in_block) == sum(place.block == block for place in same_name)
            datasets = "" if whole else f" on {join_names([place.dataset for place in in_block])}"
            names.append(row + block + datasets)
    return names


def join_names(names: Sequence[str]) -> str:
    """Joins names as in "A, B and C"."""
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _inverted(found: Mapping[ResultSet, Iterable[Key]]) -> dict[Key, list[ResultSet]]:
    results = defaultdict(list)
    for result, items in found.items():
        for item in items:
            results[item].append(result)
    return results


def on_cells(cells: Sequence[Cell], style: Style, seeds: str | None) -> list[str]:
    """Returns the notes that explain the cells. `seeds` is text such as "3 seeds", if no column gives that number."""
    notes = []
    if any(cell.std is not None for cell in cells):
        notes.append(f"Cells give the mean ± standard deviation over {seeds or 'n seeds'}, in percent.")
    elif seeds:
        notes.append(f"Cells are in percent, from {seeds}.")
    if any(cell.bold for cell in cells):
        if style.highlight == "top2":
            notes.append("Bold marks the best mean.")
        else:
            notes.append("Bold marks the best mean, and those within the seeds' noise of it.")
    if any(cell.underlined for cell in cells):
        notes.append("Underlining marks the second best.")
    return notes


def on_choice(
    blocks: Iterable[Sequence[Entry]], places: Places, user_order: Mapping[ResultSet, int], style: Style
) -> list[str]:
    """Returns the notes on the choice among a method's experiments, and on results from a single seed."""
    notes = []
    blocks = list(blocks)
    groups = [grouped(block, lambda entry: (entry.first.method, user_order.get(entry.first))) for block in blocks]
    if any(len(own) > 1 for block in groups for own in block.values()):
        notes.append("A method's experiments are ordered by val, and only the best on val can be bold on test.")
    single = [result for result in places if len(result.records) == 1 and result.marks.trained]
    if single and style.highlight == "ties" and any(len(block) > 1 for block in blocks):
        notes.append("One seed cannot show whether a difference is real.")
    return notes


def with_hidden_alternatives(places: Places) -> list[ResultSet]:
    """Returns the experiments whose method has others in the same protocol that the table does not show."""
    alike = grouped(places, lambda result: (result.method, result.protocol_key))
    shown = {key: len({result.identity for result in own}) for key, own in alike.items()}
    return [result for result in places if shown[result.method, result.protocol_key] < result.alternatives]


def on_val_rank(results: Iterable[ResultSet], places: Places) -> list[str]:
    """Returns the notes on the val rank of these experiments within their methods."""
    by_remark = grouped(results, val_rank_remark)
    return [
        f"With the settings used here, {name_experiments(own, places)} {remark}." for remark, own in by_remark.items()
    ]


def on_marks(places: Places) -> list[str]:
    """Returns the notes that explain the experiments' marks."""
    notes = []
    for mark in MARKS.values():
        for remark, results in grouped(places, mark.remark).items():
            if not remark or (len(results) == len(places) and not mark.sign and not mark.warns):
                continue
            if mark.sign and remark == mark.meaning:
                notes.append(f"{mark.sign} marks experiments that {remark}.")
            else:
                notes.append(f"{mark.sign} {name_experiments(results, places)} {remark}.".lstrip())
            for result in results:
                if mark.sign and (seeds := mark.seeds(result)):
                    which = f"{'seed' if len(seeds) == 1 else 'seeds'} {list_names(seeds)}"
                    notes.append(f"{mark.sign} applies only to {which} of {name_experiments([result], places)}.")
    return notes


def on_schedules(places: Places, slots: Sequence[Slot]) -> list[str]:
    """Returns a note if the methods had different epochs or batch sizes, which makes a comparison less fair."""
    trained = [result for result in places if result.takes_steps and not result.marks.imported]
    if len({result.method for result in trained}) < 2:
        return []  # a method's own experiments have such settings in their names or columns
    shown = {slot.column.key for slot in slots}
    notes = []
    for key, wording in (
        ("train.epochs", "Training took {} to {} epochs"),
        ("train.batch_size", "Batches had {} to {} images"),
    ):
        values = {result.settings[key] for result in trained}
        if len(values) > 1 and key not in shown:
            notes.append(f"{wording.format(min(values), max(values))} (see --columns {key}).")
    return notes


def on_columns(slots: Sequence[Slot], places: Places) -> list[str]:
    """Returns the notes on cost columns and on means over different metrics."""
    notes = []
    costs = [COSTS[slot.column.key] for slot in slots if slot.column.kind == "cost"]
    if any(cost.depends_on_hardware for cost in costs):
        records = [record for result in places for record in result.records.values()]
        devices = sorted({str(record.hardware["device"]) for record in records if "device" in record.hardware})
        if devices:
            notes.append(f"Times and memory were measured on {join_names(devices)}.")
    inference = list(dict.fromkeys(cost.heading for cost in costs if cost.of_inference))
    if inference and any(result.marks.test_time for result in places):
        notes.append(f"Test-time adaptation is not counted in {join_names(inference)}.")
    if any(slot.is_mean and len({key for key, _ in slot.sources.values()}) > 1 for slot in slots):
        notes.append("A mixed mean joins datasets whose metrics differ in k or in filtering.")
    return notes


def on_blocks(groups: Mapping[str, Sequence[Ranking]], protocols: Mapping[str, str]) -> list[str]:
    """Returns a note with the protocol of each block."""
    (first_label, first), *others = groups.items()
    notes = [f"{first_label}: {protocols[first_label]}."]
    for label, block in others:
        notes.append(f"{label}: {protocols[label]}{contrast(block, first)}.")
    return notes


def on_ranking(ranking: Ranking) -> list[str]:
    """Returns a note on how a ranking differs from its dataset's other rankings, if there are any."""
    if not ranking.differences:
        return []
    return [f"What sets this ranking apart on its dataset: {', '.join(ranking.differences)}."]


def on_published_differences(datasets: Mapping[ResultSet, str], places: Places, cards: Cards) -> list[str]:
    """Returns the notes on how the experiments differ from the runs that gave the published results."""
    compared = {result: places[result] for result in datasets}
    found = _inverted({result: cards.protocol_differences(result, dataset) for result, dataset in datasets.items()})
    notes = []
    for results, own in grouped(found, lambda departure: tuple(found[departure])).items():
        whose = f", for {name_experiments(results, compared)}" if len(results) < len(compared) else ""
        notes.append(f"Unlike the published runs{whose}: {'; '.join(own)}.")
    changed = {result: cards.changed_settings(result, dataset) for result, dataset in datasets.items()}
    if unknown := [result for result, keys in changed.items() if keys is None and result.marks.trained]:
        notes.append(f"The settings of the published runs are not known for {name_experiments(unknown, compared)}.")
    for keys, alike in grouped(filter(changed.get, changed), lambda result: ", ".join(changed[result] or ())).items():
        notes.append(f"Not all settings are their authors' for {name_experiments(alike, compared)}: {keys}.")
    if compared and not notes:
        notes.append("The split's counts, the protocol and the settings are those of the published runs.")
    for method in dict.fromkeys(result.method for result in datasets if not result.marks.imported):
        if remaining := cards.still_differs(method):
            notes.append(f"{cards.title(method)} differs from its authors' code: {'; '.join(remaining)}.")
    return notes
