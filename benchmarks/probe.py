"""Measures the cost of the probe, which a command computes once for each experiment."""

import os
import tempfile
from pathlib import Path

from benchmarks import card, made_up
from benchmarks.common import PHOTO_SETTINGS, report
from czsl_bench.experiments.job import Job
from czsl_bench.features.viewing import Viewing
from czsl_bench.launch.process import prepared_process
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec
from czsl_bench.training.seed import train_seed


def _cpu_seconds(work):
    """Returns the CPU seconds of `work`, in this process and in the children that it has waited for."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def _probe_seconds(plan):
    (planned,) = plan.experiments
    seconds = _cpu_seconds(lambda: (Viewing.of(planned.experiment.settings.protocol).probe, planned.take_probe()))
    assert planned.probe, "the probe failed"
    return seconds


def probe(photos):
    for preset in ("ut-zappos", "mit-states"):
        plan = Plan(make_sweep_spec(["oadis"], [photos], PHOTO_SETTINGS | {"preset": preset}, 5))
        report(f"The probe in a five-seed OADis command, {preset} settings", f"{_probe_seconds(plan):.2f} CPU s")
    plan = Plan(make_sweep_spec(["compcos"], [photos], PHOTO_SETTINGS | {"protocol.views": 1, "train.epochs": 30}, 1))
    probing = _probe_seconds(plan)
    experiment = plan.experiments[0].experiment
    fill_banks(plan.workspace, [experiment], lambda *_: None)
    with tempfile.TemporaryDirectory() as folder, prepared_process(TrialResources()):
        seed = _cpu_seconds(lambda: train_seed(Job(experiment, 0, SeedFolder(Path(folder))), TrialResources()))
    report("The probe of a warm 30-epoch CompCos seed", f"{probing:.2f} CPU s, {probing / seed:.1%} of {seed:.1f} s")


def troika_probe(_):
    few_images = made_up.MIT_STATES._replace(images=(1262, 600, 800), picture=(40, 30))
    labels = card.with_names_of_two_tokens(made_up.write_dataset(few_images, Path("probe-images")))
    settings = {"protocol.backbone": card.write_vit_l_14("probe-clip"), "protocol.words": "random"}
    plan = Plan(make_sweep_spec(["troika"], [labels], settings | {"preset": "mit-states"}, 1))
    report("The probe of Troika on a random ViT-L/14, at MIT-States' vocabulary", f"{_probe_seconds(plan):.0f} CPU s")
