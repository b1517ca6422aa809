"""`pytest -m gpu`: the first GPU against the CPU.

Without a GPU, the CPU runs a GPU's code paths: the bank streams and is then copied, and scores are reduced in fixed
shapes. What the simulated GPU shows better is then skipped. What starts Ray runs only under `-m gpu`.
"""

import importlib.util
import json
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks import gpu as benchmark
from czsl_bench import devices
from czsl_bench.errors import Unsupported
from czsl_bench.experiments.job import Job
from czsl_bench.features.extractor import Extractor
from czsl_bench.launch.gpus import usable
from czsl_bench.launch.jobs import run_seed
from czsl_bench.launch.process import prepared_process
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.training.resuming import resume
from czsl_bench.training.trainer import Trainer
from support import BUILT_IN, SANDBOX, TOY, TWO_VIEWS, Interrupt, banked, command, plan, records, sets

pytestmark = pytest.mark.gpu
GPUS = len(usable())
real_only = pytest.mark.skipif(not GPUS, reason="the simulated GPU has this")
DEVICE = torch.device("cuda:0" if GPUS else "cpu")
# Adam would turn the rounding of a gradient near zero into a whole step.
STEADY = {"train.optimizer": "sgd", "train.lr": 1e-3, "train.eval_every": 9, "train.batch_size": 15 if GPUS else 45}


@pytest.fixture(autouse=True)
def cuda_started():
    """Or a run on the CPU, which hides the GPUs, could be the first to ask for them."""
    if GPUS:
        torch.cuda.init()


def gpus_course():
    return nullcontext() if GPUS else devices.simulating_gpu(10**10)


@contextmanager
def trainer_on(gpu, experiment):
    resources = TrialResources(gpus=float(gpu and GPUS > 0))
    with (
        gpus_course() if gpu else nullcontext(),
        prepared_process(resources),
        Trainer(experiment, 0, Rank(resources, experiment.settings.train.precision)) as trainer,
    ):
        assert trainer.rank.device.type == (DEVICE.type if gpu else "cpu")
        yield trainer


def figures(trainer):
    trainer.fit()
    with torch.no_grad():
        options = [None, *map(float, trainer.model.eval().method.options())][:2]
    return {
        "stream": trainer.history.stream,
        "losses": [entry["losses"] for entry in trainer.history.epochs],
        "scores": [summary.true for summary in trainer.evaluator.summaries("test", options)],
    }


def trained(gpu, experiment):
    with trainer_on(gpu, experiment) as trainer:
        return figures(trainer)


def assert_agree(first, second, tolerance=2e-3):
    assert first["stream"] == second["stream"]
    for ours, theirs in zip(first["losses"], second["losses"], strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance * 1e-2)
    for ours, theirs in zip(first["scores"], second["scores"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5 * tolerance * np.abs(theirs).max())


@pytest.fixture
def no_dropout(monkeypatch):
    """A CPU, a GPU and a compiled step each draw other masks."""
    for name in ("dropout", "dropout1d", "dropout2d"):
        monkeypatch.setattr(F, name, lambda x, *_, **__: x)


@pytest.fixture(scope="module")
def one_cache(tmp_path_factory):
    return {"paths.cache": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture
def with_ray(request):
    if request.config.option.markexpr != "gpu" or not importlib.util.find_spec("ray"):
        pytest.skip("it needs Ray, and `-m gpu`")


@pytest.mark.parametrize("world", ["open", "closed"] if GPUS else ["open"])
@pytest.mark.parametrize("method", BUILT_IN if GPUS else ["compcos", "oadis", "troika"])
def test_a_method_gives_the_cpus_figures(toy, method, world, one_cache, no_dropout, request):
    settings = STEADY | one_cache | {"protocol.world": world}
    try:
        experiment, _ = banked(method, toy, settings)
    except Unsupported:
        experiment, _ = banked(method, toy, settings | request.getfixturevalue("clip"))
    assert_agree(trained(True, experiment), trained(False, experiment))


def test_the_bank_is_the_cpus(toy, tmp_path):
    images, extractor = plan("oadis", toy).experiments[0].experiment.dataset.images("train"), Extractor("tiny", 32)
    cpus, gpus = (extractor.bank(tmp_path / name, images, TWO_VIEWS) for name in ("cpu", "gpu"))
    extractor.fill(cpus, images, TWO_VIEWS, ["maps"], lambda *_: None)
    with gpus_course():
        extractor.fill(gpus, images, TWO_VIEWS, ["maps"], lambda *_: None, on=[DEVICE])
    for kind in ("pooled", "maps"):
        np.testing.assert_allclose(*(bank.open(kind).take(np.arange(90)) for bank in (gpus, cpus)), 2e-3, 1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 1e-2), ("bf16", 1e-1), ("fp16", 1e-1)])
def test_a_lower_precision_stays_near_float32(toy, precision, tolerance, one_cache, no_dropout):
    if precision == "fp16" and not GPUS:
        pytest.skip("float16 needs a GPU")
    lower, full = (
        trained(True, banked("oadis", toy, STEADY | one_cache | {"train.precision": each})[0])
        for each in (precision, "fp32")
    )
    assert_agree(lower, full, tolerance)
    has_effect = precision != "tf32" or (GPUS > 0 and torch.cuda.get_device_capability() >= (8, 0))
    assert (lower["losses"] != full["losses"]) == has_effect


@pytest.mark.parametrize("method", ["compcos", "oadis", "attrop"] if GPUS else ["compcos"])
def test_a_compiled_step_gives_the_eager_figures(toy, method, one_cache, no_dropout):
    settings = STEADY | one_cache | {"train.epochs": 3, "train.compile_backend": "inductor" if GPUS else "aot_eager"}
    with trainer_on(True, banked(method, toy, settings | {"train.compile": True})[0]) as trainer:
        compiled = figures(trainer)
        assert trainer.optimization.compiled.refusal is None
    assert_agree(compiled, trained(True, banked(method, toy, settings)[0]))


@real_only
@pytest.mark.parametrize(("method", "precision"), [("oadis", "fp32"), ("compcos", "fp16"), ("troika", "bf16")])
def test_a_resumed_seed_gives_identical_figures(toy, method, precision, one_cache, request):
    settings = one_cache | (request.getfixturevalue("clip") if method == "troika" else {})
    experiment, folder = banked(method, toy, settings | {"train.epochs": 3, "train.precision": precision})
    with trainer_on(True, experiment) as trainer:
        trainer.fit([Interrupt(2, folder.checkpoint)])
    with trainer_on(True, experiment) as trainer:  # it streams the epoch that an unbroken seed reads from its copy
        resume(trainer, folder.checkpoint)
        resumed = figures(trainer)
    np.testing.assert_equal(resumed, trained(True, experiment))


@real_only
@pytest.mark.parametrize("finetune", [True, False])
def test_fresh_views_and_finetuning_give_the_cpus_figures(toy, finetune, one_cache, no_dropout):
    settings = {"protocol.views": "fresh", "protocol.finetune": finetune, "train.backbone_lr": 1e-3}
    experiment, _ = banked("compcos", toy, STEADY | one_cache | settings)
    assert_agree(trained(True, experiment), trained(False, experiment))


@pytest.mark.skipif(GPUS == 1, reason="NCCL needs two GPUs")
@pytest.mark.parametrize("method", ["compcos", "oadis"] if GPUS else ["compcos"])
def test_two_ranks_give_the_losses_of_one(toy, method, one_cache):
    """On GPUs that holds for BatchNorm too, which OADis has, as its statistics are shared."""
    dropouts = ["compcos.method.dropout", "oadis.method.channel_dropout", "oadis.method.word_dropout"]
    settings, found = STEADY | one_cache | {f"methods.{name}": 0 for name in dropouts}, []
    for processes in (1, 2):
        planned = plan(method, toy, settings, processes=processes)
        experiment, folder = planned.experiments[0].experiment, planned.experiments[0].folders[0]
        fill_banks(planned.workspace, [experiment], lambda *_: None)
        outcome = run_seed(Job(experiment, 0, folder), TrialResources(processes, gpus=min(processes, GPUS)))
        assert not outcome.get("error")
        found.append(json.loads(folder.result.read_text()))
    assert [record["hardware"]["device"] != "cpu" for record in found] == [GPUS > 0] * 2
    one, two = ({**record, "losses": [e["losses"] for e in record["val_curve"]], "scores": []} for record in found)
    assert_agree(two, one)


def test_trials_that_share_the_gpu_give_the_figures_of_one_alone(toy, one_cache, with_ray):
    settings = one_cache | {"train.epochs": 3}
    command("run", "--method", "compcos", "--dataset", toy, "--seeds", 3, *sets(TOY | settings), prefix=SANDBOX)
    record = records()["compcos", 0]
    assert 0 < record["hardware"]["gpus"] < 1 if GPUS else record["hardware"]["device"] == "cpu"
    assert [entry["losses"] for entry in record["val_curve"]] == trained(True, banked("compcos", toy, settings)[0])[
        "losses"
    ]


@pytest.mark.skipif(GPUS > 0, reason="with a GPU, `python -m benchmarks gpu` is a command of its own")
def test_the_benchmark_runs_at_a_toy_size(capsys):
    with gpus_course():
        benchmark.run([benchmark.epochs, benchmark.oadis, benchmark.bank])
    output = capsys.readouterr().out
    assert all(measured in output for measured in ("bare replay", "baseline", "bare decoding"))
    assert "NOT compiled" not in output
