"""Finds the experiments to verify, and runs the checks on them in order."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from czsl_bench.config.settings import Paths, Protocol
from czsl_bench.config.validation import validated
from czsl_bench.errors import UserError
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.inference.packing import find_parent
from czsl_bench.inference.restore import RestoreOptions
from czsl_bench.records import pack_files
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run
from czsl_bench.records.kept_source import Accepts, require_trust, source_of
from czsl_bench.records.layout import Origin
from czsl_bench.records.result_set import ResultSet
from czsl_bench.records.run_argument import is_pack, select
from czsl_bench.records.scanning import Scan, scan
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.verification import recomputed, stored
from czsl_bench.verification.outcomes import Check, ExperimentVerdict, Verdict
from czsl_bench.verification.stored import Claim


def verify(
    wanted: str,
    paths: Paths,
    dataset: str | None = None,
    data: Sequence[str] = (),
    accepts: Accepts = lambda _: False,
    backbone: str | None = None,
    all_data_is_claimed: bool = True,
) -> Verdict:
    """Verifies a pack or a run. It raises UserError only if it cannot start, or if the user declines the source.

    Args:
        wanted: A pack, or a method, a variant, an id or a folder.
        paths: Where runs, datasets and feature banks are.
        dataset: A dataset's name, which selects one of a method's experiments.
        data: The datasets on which to compute the scores again. If there are none, no method's code runs.
        accepts: It is called to ask the user before running source that they have not trained or trusted.
        backbone: Where the backbone is on this machine, if it cannot be found by its recorded name.
        all_data_is_claimed: If false, a dataset in `data` may be meant for other packs. It then applies only to the
            experiments that have its split or its name.
    """
    manifest = pack_files.Manifest()
    checks = []
    if is_pack(wanted):
        if dataset:
            raise UserError(
                "A pack is verified whole, so leave --dataset out. --data gives the dataset to check it on."
            )
        pack = Path(wanted).expanduser()
        folder = pack_files.unpacked(pack)
        manifest = pack_files.Manifest.of(folder)
        found = scan(folder)
        checks.append(Check.of("checksums", stored.checksums, pack, manifest))
    else:
        found = _scan_of_run(wanted, paths, dataset)
    claims = [_claim(result) for result in found.experiments if result.records]
    checks.append(Check.of("records", stored.readable, found.problems, claims, manifest.seeds))
    is_whole = all(check.status != "failed" for check in checks)

    workspace = Workspace(paths)
    by_fingerprint = {workspace.dataset(name)[1].fingerprint: name for name in data}
    claimed = {claim.record.content.split for claim in claims}
    unclaimed = [name for fingerprint, name in by_fingerprint.items() if fingerprint not in claimed]
    experiments = []
    for claim in claims:
        own = _stored_checks(claim, manifest.seeds.get(claim.result.identity, ()), found.experiments)
        # If a dataset was meant for this experiment but has another split, the check must fail.
        meant = [name for name in data if workspace.dataset(name)[1].name == claim.record.dataset]
        meant += unclaimed if all_data_is_claimed else []
        own_data = by_fingerprint.get(claim.record.content.split, next(iter(meant), None))
        if own_data is None:
            own.append(Check("split", "not checked", f"Give --data with the dataset {claim.record.dataset}."))
        else:
            own.append(Check.of("split", recomputed.split, claim, own_data, workspace))
        has_failed = not is_whole or any(check.status == "failed" for check in own)
        # Tables show the record's backbone, so a pack's origin.json must not put another in its place.
        own_backbone = backbone or (claim.record.settings.protocol.backbone if is_pack(wanted) else None)
        options = RestoreOptions(own_data, None, accepts, own_backbone)
        own.append(_scores_check(claim, options, has_failed, workspace))
        experiments.append(ExperimentVerdict(claim.result.identity, claim.record, own))
    return Verdict(wanted, checks, experiments)


def _scan_of_run(wanted: str, paths: Paths, dataset: str | None) -> Scan:
    """Scans the experiment's folders again, to also find a seed whose edited record gives another id."""
    if (path := Path(wanted).expanduser()).is_dir() and any(path.glob("seed-*")):
        return scan(path)
    selection = select(paths.runs, wanted, dataset, None, trained=True, by_val=True)
    return scan(
        *dict.fromkeys(file.parents[1] for file in selection.result.files if file.parent.name.startswith("seed-"))
    )


def _claim(result: ResultSet) -> Claim:
    return Claim(result, [(SeedFolder(file.parent), read_run(Record, file)) for file in result.record_files.values()])


def _stored_checks(claim: Claim, finished: Collection[int], others: Sequence[ResultSet]) -> list[Check]:
    checks = [
        Check.of("id", stored.identity, claim),
        Check.of("seeds", stored.seeds, claim, finished),
        Check.of("metrics", stored.metrics_follow, claim),
        Check.of("epoch", stored.epoch, claim),
        Check.of("weights", stored.weights, claim),
        Check.of("source", stored.source, claim),
    ]
    if claim.record.is_derived:
        checks.append(Check.of("parent", stored.parent, claim, find_parent(claim.result, others)))
    return checks


def _scores_check(claim: Claim, options: RestoreOptions, has_failed: bool, workspace: Workspace) -> Check:
    if not all(folder.model.exists() for folder, _ in claim.seeds):
        return Check("scores", "not checked", "Without the weights, the scores cannot be computed again.")
    if options.data is None:
        return Check("scores", "not checked", "Give --data to compute the scores again from the weights.")
    if has_failed:
        return Check("scores", "not checked", "Another check has failed, so the method's code was not run.")
    experiment = claim.experiment
    require_trust(source_of(experiment, None, [experiment.folder.resolve().parents[1]]), options.accepts)
    _require_backbone(claim, options.backbone or Origin.of(claim.record, experiment.folder).backbone, workspace)
    return Check.of("scores", recomputed.scores, claim, replace(options, accepts=lambda _: True), workspace)


def _require_backbone(claim: Claim, name: str, workspace: Workspace) -> None:
    """Raises UserError if this machine lacks the backbone. That says nothing about the result, so no check fails."""
    values = dict(claim.record.settings.protocol) | {"backbone": name, "views": 0, "augment": Protocol().augment}
    try:
        workspace.extractor(validated(Protocol, values, "The record's protocol"))
    except UserError as error:
        raise UserError(f"{error}\nIf you have the backbone in a folder, give it as in --backbone hf:FOLDER.") from None
