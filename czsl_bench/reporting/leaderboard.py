"""Groups experiments into rankings, each of which has one split and one protocol."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from czsl_bench.errors import UserError, suggestion
from czsl_bench.records import pack_files
from czsl_bench.records.conditions import describe, differing
from czsl_bench.records.formats import Run
from czsl_bench.records.headline import Headline
from czsl_bench.records.result_set import LAST_STAGE, READS, ResultSet, differences, grouped
from czsl_bench.records.run_argument import BY_VAL, chosen_on_val, followed, matching
from czsl_bench.records.scanning import scan, unequal_copies
from czsl_bench.reporting.filtering import filter_where
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.labels import Label, labels_of, methods_and_variants

# The description of a protocol leaves these settings out while they have their default values.
_OPTIONAL_PHRASES = {
    "resize": "the {}'s resize",
    "augment": "augmentation: {}",
    "normalize": "normalisation: {}",
    "shots": "shots: {}",
}
_IN_OTHER_PHRASES = {
    "split",
    "k",
    "imported",
    "finetune",
    "backbone_precision",
    "test_time",
    "trained_elsewhere",
    "reads",
}


@dataclass(eq=False)
class Ranking:
    """The experiments of one split and one protocol, in the order in which they are shown."""

    dataset: str
    results: list[ResultSet]
    differing_keys: list[str] = field(
        default_factory=list
    )  # the keys of `protocol` in which the dataset's rankings differ

    @property
    def run(self) -> Run:
        return self.results[0].run

    @property
    def protocol(self) -> dict[str, Any]:
        return self.results[0].protocol

    @property
    def world(self) -> str:
        return self.results[0].world

    def headline(self) -> Headline:
        return self.results[0].headline()

    @property
    def kind(self) -> tuple[bool, bool, bool, bool, int, str]:
        """The key that sorts the blocks of a table."""
        protocol = self.protocol
        reads = READS.index(protocol["reads"])
        unknown_training = protocol["imported"], protocol["trained_elsewhere"]
        return *unknown_training, protocol["test_time"], protocol["finetune"], reads, protocol.get("parent", "")

    @property
    def has_alternatives(self) -> bool:
        """Whether a method has several experiments in this ranking, so that one must be chosen on val."""
        return len({result.method for result in self.results}) < len(self.results)

    def val_choices(self) -> list[ResultSet]:
        """Returns each method's finished experiment with the best val AUC.

        The list is sorted by test AUC, best first.
        """
        finished = grouped((result for result in self.results if result.records), lambda result: result.method)
        chosen = [min(own, key=lambda result: result.val_order) for own in finished.values()]
        return sorted(chosen, key=lambda result: (-result.auc("test").mean, result.method))

    def _condition(self, key: str) -> Any:
        conditions = self.results[0].conditions
        if key == "finetune":  # this is also true if the method trained the whole image encoder
            return self.protocol[key]
        return conditions.get(f"protocol.{key}", conditions.get(key))

    @property
    def differences(self) -> list[str]:
        """The conditions in which this ranking differs from the dataset's other rankings, in words."""
        return [text for key in self.differing_keys if (text := describe(key, self._condition(key)))]

    @cached_property
    def phrases(self) -> dict[str, str]:
        """The protocol in words, by setting. Two rankings of one dataset always differ in some phrase."""
        protocol = self.protocol
        phrases = {"world": f"{self.world} world"}
        if protocol["imported"]:
            phrases["backbone"] = "scores from other programs"
        else:
            phrases |= self._training_phrases()
        if protocol.get("filtered"):
            phrases["filtered"] = "several true attributes"
        if "split" in self.differing_keys:
            phrases["split"] = f"split: {self._condition('split')}"
        if "k" in self.differing_keys:
            phrases["k"] = f"top {protocol['k']}"
        if not protocol["imported"]:
            remaining = [key for key in protocol if key not in phrases and key not in _IN_OTHER_PHRASES]
            phrases |= {key: describe(key, self._condition(key)) for key in remaining}
        return phrases

    def _training_phrases(self) -> dict[str, str]:
        protocol = self.protocol
        backbone = str(self._condition("backbone"))
        if protocol["finetune"]:
            backbone = f"fine-tuned {backbone}"
        if protocol["backbone_precision"] == "bf16":
            backbone += " in bfloat16"
        views = {0: "no augmentation", 1: "1 view"}.get(protocol["views"], f"{protocol['views']} views")
        phrases = {"backbone": backbone, "image_size": f"{protocol['image_size']} px", "views": views}
        for key, wording in _OPTIONAL_PHRASES.items():
            if key in protocol:
                phrases[key] = wording.format(self._condition(key))
        phrases["words"] = f"words: {self._condition('words')}"
        if protocol["reads"] != LAST_STAGE:
            phrases["reads"] = f"reading {protocol['reads']}"
        if protocol["test_time"]:
            phrases["test_time"] = "adapted at test time"
        if protocol["trained_elsewhere"]:
            phrases["trained_elsewhere"] = "trained elsewhere"
        if "parent" in protocol:
            phrases["parent"] = describe("parent", protocol["parent"])
        return phrases

    def description(self) -> str:
        """Returns the protocol as one line of text."""
        return ", ".join(self.phrases.values())


@dataclass
class Leaderboard:
    """The experiments that the user selected, grouped into rankings."""

    rankings: list[Ranking]
    labels: dict[ResultSet, Label]
    user_order: dict[ResultSet, int]  # each experiment's position in the order that the user gave
    scanned: list[ResultSet]  # all experiments that were found, including those that the options left out
    problems: list[str]
    unfinished: Sequence[ResultSet] = ()  # the experiments on its datasets that have no finished seed

    @classmethod
    def read(
        cls,
        runs: Path,
        dataset: str | Sequence[str] | None = None,
        methods: Sequence[str] = (),
        identities: Collection[str] | None = None,
        where: Sequence[str] = (),
        opened_packs: Sequence[Path] = (),
    ) -> "Leaderboard":
        """Reads the records under `runs` and ranks the selected experiments.

        `methods` may also hold variants and ids.
        """
        found = scan(runs, *opened_packs)
        scanned = found.results()
        _add_choices_of_packs(scanned, opened_packs)
        problems = [*found.problems, *unequal_copies(scanned)]
        results = [result for result in scanned if identities is None or result.run.identity() in identities]
        if not results:
            warnings = "".join(f"{problem}\n" for problem in problems)
            raise UserError(
                f"{warnings}There are no runs under {runs}. Create some with `czsl-bench run`, or set paths.runs."
            )
        datasets = [dataset] if isinstance(dataset, str) else list(dataset or ())
        names = dataset_names(results, datasets)
        results = filter_where([result for result in results if _split_of(result) in names], where)
        user_order = _asked_order(results, methods)
        results = [result for result in results if not methods or result in user_order]
        unfinished = [each for each in found.experiments if not each.records and _split_of(each) in names]
        return cls(
            build_rankings(results, names, datasets, user_order),
            _labels(results),
            user_order,
            scanned,
            problems,
            unfinished,
        )

    @property
    def results(self) -> list[ResultSet]:
        return [result for ranking in self.rankings for result in ranking.results]

    def name(self, result: ResultSet) -> str:
        """Returns the experiment's name as commands accept it."""
        return self.labels[result].text()

    @cached_property
    def cards(self) -> Cards:
        return Cards()

    def display_name(self, result: ResultSet) -> str:
        """Returns the experiment's name, with the title from its method's card in place of the method's name."""
        return self.labels[result].text(self.cards.title)

    def dataset_title(self, dataset: str) -> str:
        return self.cards.dataset_title(dataset)

    def family(self, result: ResultSet) -> str:
        """Returns the name that a plot gives to this experiment and to the others that may share its curve."""
        return self.cards.title(result.method)

    def ablated(self, rankings: Sequence[Ranking]) -> list[str]:
        """Returns the settings that differ within a method, if the rankings look like an ablation.

        They do if most experiments share their method with another experiment.
        """
        groups = [own for ranking in rankings for own in grouped(ranking.results, lambda each: each.method).values()]
        several = [own for own in groups if len(own) > 1]
        if 2 * sum(map(len, several)) <= sum(map(len, groups)):
            return []
        return list(dict.fromkeys(key for own in several for key in differences(own) if key in own[0].settings))


def build_rankings(
    results: Sequence[ResultSet],
    names: Mapping[tuple[str, int], str],
    datasets: Sequence[str],
    user_order: Mapping[ResultSet, int],
) -> list[Ranking]:
    """Groups experiments into rankings.

    `names` comes from `dataset_names`. `datasets` and `user_order` give the order, if the user chose one.
    """
    rankings = [
        Ranking(names[_split_of(own[0])], _in_order(own, user_order))
        for own in grouped(results, lambda result: result.protocol_key).values()
    ]
    for peers in grouped(rankings, lambda ranking: (ranking.dataset, ranking.protocol["imported"])).values():
        differing_keys = differing([peer.protocol for peer in peers])
        for ranking in peers:
            ranking.differing_keys = differing_keys
    rankings.sort(key=lambda ranking: (ranking.kind, ranking.description()))
    rankings.sort(key=lambda ranking: datasets.index(ranking.dataset) if datasets else ranking.dataset)
    return rankings


def _add_choices_of_packs(results: Sequence[ResultSet], folders: Sequence[Path]) -> None:
    """Restores each packed experiment's val rank.

    A pack records it, because it lacks the method's other experiments.
    """
    choices = {identity: choice for folder in folders for identity, choice in pack_files.choices(folder).items()}
    for result in results:
        if (choice := choices.get(result.identity)) and choice.alternatives > result.alternatives:
            result.val_rank, result.alternatives = choice


def _in_order(results: Sequence[ResultSet], user_order: Mapping[ResultSet, int]) -> list[ResultSet]:
    """Keeps a method's experiments together, sorted by val.

    Methods are sorted by the test AUC of their best experiment on val.
    """

    def place(own: list[ResultSet]) -> tuple[int, float, str]:
        first = own[0]
        return user_order.get(first, 0), -first.auc("test").mean if first.records else 1, first.method

    by_val = sorted(results, key=lambda result: result.val_order)
    groups = grouped(by_val, lambda result: (user_order.get(result, 0), result.method))
    return [result for own in sorted(groups.values(), key=place) for result in own]


def _labels(results: Sequence[ResultSet]) -> dict[ResultSet, Label]:
    """Labels the experiments.

    Experiments that differ only in the features that they read are ranked separately. They still get different labels,
    because `compare` shows them side by side.
    """
    groups = grouped(results, lambda result: repr(sorted((result.protocol | {"reads": ""}).items())))
    return {result: label for group in groups.values() for result, label in labels_of(group).items()}


def _split_of(result: ResultSet) -> tuple[str, int]:
    return result.run.content.split, result.run.k


def dataset_names(results: Sequence[ResultSet], wanted: Sequence[str]) -> dict[tuple[str, int], str]:
    """Returns a name for each wanted split. A split that was used under several names is still one dataset."""
    aliases = {key: {result.run.dataset for result in own} for key, own in grouped(results, _split_of).items()}
    known = {result.run.dataset for result in results}
    for name in wanted:
        if name not in known:
            raise UserError(f"There are no runs on '{name}'. {suggestion(name, known)}")
    if not wanted:
        return {key: min(own) for key, own in aliases.items()}
    return {key: name for name in reversed(wanted) for key, own in aliases.items() if name in own}


def _narrowed(found: Sequence[ResultSet], wanted: str) -> list[ResultSet]:
    """Returns the experiments that `wanted` selects.

    A method's name selects all its experiments. Any other name selects the experiment that it points to in each
    protocol.
    """
    groups = grouped(found, lambda result: (result.method, result.protocol_key)).values()
    if wanted.endswith(BY_VAL):
        return [result for own in groups for result in chosen_on_val(own, wanted)]
    if Path(wanted).stem.lower() == found[0].method.lower():
        return list(found)
    return [result for own in groups for result in followed(own, wanted)]


def _asked_order(results: Sequence[ResultSet], methods: Sequence[str]) -> dict[ResultSet, int]:
    labels = _labels(results) if methods else {}
    places: dict[ResultSet, int] = {}
    for place, wanted in enumerate(methods):
        found = matching(results, wanted) or [result for result in results if labels[result].text() == wanted]
        if not found:
            raise UserError(f"There are no runs of '{wanted}'. {suggestion(wanted, methods_and_variants(results))}")
        for result in _narrowed(found, wanted):
            places.setdefault(result, place)
    return places
