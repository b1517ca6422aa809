"""Finds the experiments that an argument of `compare` refers to."""

import os
from pathlib import Path

from czsl_bench.errors import UserError, suggestion
from czsl_bench.records.pack_files import opened
from czsl_bench.records.result_set import ResultSet
from czsl_bench.records.run_argument import ambiguous, at_path, chosen_on_val, followed, holders, is_pack, matching
from czsl_bench.reporting.labels import methods_and_variants
from czsl_bench.reporting.leaderboard import Leaderboard


def finished_matching(board: Leaderboard, wanted: str) -> list[ResultSet]:
    """Returns the experiments with this name, or at this path, that have a finished seed."""
    finished = [result for result in board.results if result.records]
    for result in holders(board.unfinished, wanted):
        if not result.marks.rescored:
            raise UserError(
                f"'{wanted}' means {result.identity} on {result.run.dataset}, which has no finished seed. "
                "Run it again, choose another --dataset, or give the id of an earlier experiment."
            )
    found = matching(finished, wanted) or [result for result in finished if board.name(result) == wanted]
    if not found and wanted and os.path.exists(path := Path(os.path.expanduser(wanted)).absolute()):
        there, seed = at_path(opened(path) if is_pack(wanted) else path)
        if seed is not None:
            raise UserError(f"{wanted} is one seed, and whole experiments are compared. Give its parent folder.")
        identities = {result.identity for result in there}
        found = [result for result in finished if result.identity in identities]
    if not found:
        hint = suggestion(wanted, methods_and_variants(finished))
        raise UserError(f"There is no finished run of '{wanted}'. {hint}")
    return found


def select_one(results: list[ResultSet], wanted: str) -> ResultSet:
    """Returns the experiment that the name points to. If it points to none of `results`, returns the best on val."""
    chosen = chosen_on_val(followed(results, wanted), wanted)
    if len(chosen) > 1:
        raise ambiguous(wanted, chosen)
    return chosen[0]
