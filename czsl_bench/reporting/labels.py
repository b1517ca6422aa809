"""The names under which tables, plots and comparisons show experiments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from czsl_bench.records.result_set import ResultSet, distinguishing, grouped


def named(result: ResultSet, method: str, keys: Iterable[str], variant: str = "") -> str:
    """The method, followed in brackets by the variant and by these conditions."""
    details = ", ".join(filter(None, [variant, *result.described(keys)]))
    return f"{method} ({details})" if details else method


@dataclass(frozen=True)
class Label:
    result: ResultSet
    variant: str  # empty unless no other experiment of the method has it
    keys: Sequence[str]  # the conditions in which the method's experiments differ

    def text(self, title: Callable[[str], str] = str) -> str:
        return named(self.result, title(self.result.method), () if self.variant else self.keys, self.variant)


def labels_of(results: Iterable[ResultSet]) -> dict[ResultSet, Label]:
    """Tells apart the experiments of one protocol."""
    labels = {}
    for alternatives in grouped(results, lambda result: result.method).values():
        # What an experiment reads follows from its settings and its code, which the label already has.
        keys = [key for key in distinguishing(alternatives) if key != "reads"]
        variants = [next(iter(result.variants), "") for result in alternatives]
        for result, variant in zip(alternatives, variants, strict=True):
            labels[result] = Label(result, variant if variants.count(variant) == 1 else "", keys)
    return labels


def methods_and_variants(results: Iterable[ResultSet]) -> set[str]:
    return {name for result in results for name in (result.method, *result.variants)}
