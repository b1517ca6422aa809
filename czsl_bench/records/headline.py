"""The metric by which an experiment is chosen and ranked, and its name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Headline:
    """Says which version of a metric stands for an experiment: filtered or standard, and at which k."""

    filtered: bool
    k: int

    def key(self, metric: str = "auc", k: int | None = None) -> str:
        """Returns the key in a record's metrics, such as `auc@1` or `hm_filtered@3`."""
        suffix = "_filtered" if self.filtered else ""
        return f"{metric}{suffix}@{k or self.k}"

    def name(self, split: str, heading: str = "AUC") -> str:
        """Returns the name that is shown to users, such as "val AUC@1" or "test filtered AUC@3"."""
        kind = "filtered " if self.filtered else ""
        return f"{split} {kind}{heading}@{self.k}"

    def title(self, split: str, heading: str = "AUC") -> str:
        """Returns the name with a capital letter, for an axis or a heading."""
        return self.name(split.title(), heading)
