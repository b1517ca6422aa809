"""The names under which tables, plots and comparisons show experiments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from czsl_bench.records.result_set import ResultSet, distinguishing, grouped


def named(result: ResultSet, method: str, keys: Iterable[str], variant: str = "") -> str:
    """Returns the method's name, followed in brackets by the variant and the conditions in `keys`."""
    details = ", ".join(filter(None, [variant, *result.described(keys)]))
    return f"{method} ({details})" if details else method


@dataclass(frozen=True)
class Label:
    """The parts of an experiment's displayed name."""

    result: ResultSet
    variant: str  # empty if another experiment of the method has the same variant
    keys: Sequence[str]  # the conditions in which the method's experiments differ

    def text(self, title: Callable[[str], str] = str) -> str:
        """Returns the displayed name. `title` converts the method's name to the text that is shown for it."""
        return named(self.result, title(self.result.method), () if self.variant else self.keys, self.variant)


def labels_of(results: Iterable[ResultSet]) -> dict[ResultSet, Label]:
    """Returns a distinct label for each experiment of one protocol."""
    labels = {}
    for alternatives in grouped(results, lambda result: result.method).values():
        # What an experiment reads follows from its settings and its code, which the label already has.
        keys = [key for key in distinguishing(alternatives) if key != "reads"]
        variants = [next(iter(result.variants), "") for result in alternatives]
        for result, variant in zip(alternatives, variants, strict=True):
            labels[result] = Label(result, variant if variants.count(variant) == 1 else "", keys)
    return labels


def methods_and_variants(results: Iterable[ResultSet]) -> set[str]:
    """Returns the names of the experiments' methods and variants, for suggestions in error messages."""
    return {name for result in results for name in (result.method, *result.variants)}
