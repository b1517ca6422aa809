"""The outcome of `verify`: a result for each check, and how far each experiment was verified."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from czsl_bench.errors import UserError
from czsl_bench.records.formats import Run

# The levels of verification, from the lowest to the highest.
LEVELS = {
    "failed": "A check has failed.",
    "partial": "The test metrics follow from the stored scores, but something is lacking to check the other metrics.",
    "metrics": "The metrics follow from the stored per-image scores.",
    "split": "The metrics follow from the stored scores, and these have the labels of the claimed split.",
    "scores": "The weights gave the stored scores again, on the claimed split.",
}
LIMITS = (
    "These checks cannot show how the weights were trained, whether the method's code or a choice of settings used the "
    "test split, or whether other runs were left out. Without --data they show only that the files agree with each "
    "other, which a careful forger can arrange. `czsl-bench reproduce` trains the seeds again."
)


class Failed(Exception):
    """A check has found a contradiction. The message says what it is."""


class NotChecked(Exception):
    """A check cannot be made in full, and nothing in it has failed. The message says what is lacking."""


@dataclass(frozen=True)
class Check:
    """The outcome of one check."""

    name: str
    status: Literal["passed", "failed", "not checked"]
    detail: str

    @classmethod
    def of(cls, name: str, check: Callable[..., str], *arguments: Any) -> "Check":
        """Runs a check, which returns what it has shown or raises Failed or NotChecked. A damaged file fails it."""
        try:
            return cls(name, "passed", check(*arguments))
        except NotChecked as lack:
            return cls(name, "not checked", str(lack))
        except (Failed, UserError) as fault:
            return cls(name, "failed", str(fault))
        except (ValueError, TypeError, LookupError) as error:  # an edited file can hold arrays of any shape
            return cls(name, "failed", f"The stored files do not fit together ({error!r}).")


@dataclass(frozen=True)
class ExperimentVerdict:
    """The checks of one experiment."""

    identity: str
    run: Run
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    @property
    def level(self) -> str:
        """The key of LEVELS that the experiment has reached."""
        passed = {check.name for check in self.checks if check.status == "passed"}
        if not self.passed:
            return "failed"
        if "scores" in passed:
            return "scores"
        if "metrics" not in passed:
            return "partial"
        return "split" if "split" in passed else "metrics"


@dataclass(frozen=True)
class Verdict:
    """The checks of a pack or a run, and of each experiment in it."""

    subject: str
    checks: list[Check]  # the checks that concern the whole pack
    experiments: list[ExperimentVerdict]

    @property
    def all_checks(self) -> list[Check]:
        return [*self.checks, *(check for experiment in self.experiments for check in experiment.checks)]

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.all_checks)

    def as_dict(self) -> dict[str, Any]:
        """Returns the verdict as `verify --json` prints it."""
        is_whole = all(check.status != "failed" for check in self.checks)
        experiments = [
            {
                "id": each.identity,
                "method": each.run.method,
                "dataset": each.run.dataset,
                "level": each.level if is_whole else "failed",
                "checks": list(map(asdict, each.checks)),
            }
            for each in self.experiments
        ]
        checks = list(map(asdict, self.checks))
        return {"passed": self.passed, "checks": checks, "experiments": experiments, "limits": LIMITS}
