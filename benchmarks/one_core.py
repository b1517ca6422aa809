"""Compares our optimised code with plain baselines, each on one thread."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import literal
from benchmarks.baseline import Baseline
from benchmarks.common import PHOTO_SETTINGS, made_up_vocabulary, model_spec, report, report_ratio, timed
from czsl_bench.api import Batch
from czsl_bench.data.dataset import ImageSet
from czsl_bench.evaluation.metrics import metrics as all_metrics
from czsl_bench.evaluation.scorefile import ScoreFile
from czsl_bench.features.crops import Framing
from czsl_bench.features.viewing import Viewing
from czsl_bench.launch.process import prepared_process
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec
from czsl_bench.system import usable_cores
from czsl_bench.training.optimizers import make_optimizers
from czsl_bench.training.trainer import Trainer


def _planned(method, photos, preset):
    plan = Plan(make_sweep_spec([method], [photos], {**PHOTO_SETTINGS, "preset": preset}, 1))
    return plan.experiments[0].experiment, plan.workspace


def banked(method, photos, preset):
    """Returns an experiment on the photos, with its feature banks filled."""
    experiment, workspace = _planned(method, photos, preset)
    fill_banks(workspace, [experiment], lambda *_: None)
    return experiment


def epochs(photos):
    cases = [("oadis", "ut-zappos"), *((method, "mit-states") for method in ("oadis", "compcos", "labelembed-plus"))]
    for method, preset in cases:
        experiment = banked(method, photos, preset)
        with prepared_process(TrialResources()):
            baseline = Baseline(experiment).epoch_seconds()
            with Trainer(experiment, 0, Rank(TrialResources())) as trainer:
                ours = timed(functools.partial(trainer.train_epoch, 1), 1 if method == "oadis" else 9)
        report_ratio(f"A warm {method} epoch, {preset} settings", baseline, ours)


def _step(losses, batch, optimizer):
    optimizer.zero_grad()
    sum(losses(batch).values()).backward()
    optimizer.step()


def steps(_):
    for name, repeats in (("graphemb", 7), ("attrop", 3), ("symnet", 1), ("tmn", 1)):
        plan = model_spec(name, made_up_vocabulary(115, 245, 1262, 700))
        model = plan.build(0, torch.device("cpu"))
        size = plan.settings.train.batch_size
        seconds = []
        pair = torch.randint(1262, (size,))
        batch = Batch(torch.rand(size, 512), *model.method.seen[pair].T, pair, torch.arange(size))
        plain = (torch.optim.SGD if name == "symnet" else torch.optim.Adam)(model.parameters(), lr=1e-4)
        forms = [
            (functools.partial(literal.LOSSES[name], model.method), plain),
            (model.method, make_optimizers(model, plan.settings.train)["main"]),
        ]
        with prepared_process(TrialResources()):
            for losses, optimizer in forms:
                _step(losses, Batch(*(column[:8] for column in batch[:5])), optimizer)
                seconds.append(timed(functools.partial(_step, losses, batch, optimizer), repeats))
        report_ratio(f"A {name} step at MIT-States' vocabulary", *seconds)


def metrics(_):
    torch.set_num_threads(1)
    vocabulary, generator = made_up_vocabulary(115, 245, 1262, 400), np.random.default_rng(0)
    pairs, labels = np.concatenate([vocabulary.seen, vocabulary.unseen]), generator.integers(862, 1662, 12_995)
    scores = generator.normal(size=(len(labels), len(pairs))).astype(np.float32)
    scores[np.arange(len(labels)), labels] += 2.5
    arrays = scores, pairs, np.arange(len(pairs)) < 1262, labels
    baseline = timed(lambda: literal.evaluate(*map(torch.from_numpy, arrays)))
    report_ratio(
        "All metrics at MIT-States' test size",
        baseline,
        timed(lambda: all_metrics(ScoreFile(*arrays).summary()), 5),
    )
    report("One top-5 pass over those scores", f"{timed(lambda: torch.from_numpy(scores).topk(5), 5):.3g} s")
    report("One plain maximum over those scores", f"{timed(lambda: torch.from_numpy(scores).amax(1), 5):.3g} s")


def bank(photos):
    experiment, workspace = _planned("compcos", photos, "mit-states")
    extractor = workspace.extractor(experiment.settings.protocol)
    images = experiment.dataset.images("train")
    cores = usable_cores()
    subset = ImageSet("subset", images.paths[: 24 * cores], images.keys[: 24 * cores])
    torch.set_num_threads(cores)
    pixels = torch.rand(16, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    with torch.inference_mode(), tempfile.TemporaryDirectory() as cache:
        bare = 16 / timed(lambda: extractor.backbone.extract(pixels), 9)

        def rate(viewing):
            empty = extractor.bank(Path(cache), subset, viewing)
            return (
                16
                * len(subset.paths)
                / timed(lambda: extractor.fill(empty, subset, viewing, ["maps"], lambda *_: None))
            )

        ours, mild = (rate(Viewing(Framing.imagenet(224), 16, augment)) for augment in ("crop", "mild"))
    report("Building the bank with mild augmentation", f"{mild:.1f} views/s, {mild / ours:.2f} of the crop's rate")
    report(
        f"Building the bank on {cores} cores",
        f"bare backbone {bare:.1f} views/s, ours {ours:.1f}, {ours / bare:.2f}",
    )
