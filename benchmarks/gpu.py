"""Measures the numbers of docs/reference/gpu.md on the first GPU. Without a GPU, it runs at a toy size."""

import copy
import functools
import os
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from unittest import mock

import torch

from benchmarks import made_up
from benchmarks.baseline import Baseline
from benchmarks.common import report, report_ratio, timed
from czsl_bench.data.dataset import ImageSet
from czsl_bench.features import bank_builder, stores
from czsl_bench.features.crops import Framing
from czsl_bench.features.viewing import Viewing, ViewMaker
from czsl_bench.launch.process import prepared_process
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec
from czsl_bench.system import usable_cores
from czsl_bench.training.trainer import Trainer


class Bench:
    """Writes one synthetic dataset into the working folder, and times work on it."""

    def __init__(self, size):
        self.size = size
        self.real = torch.cuda.is_available()
        self.device = torch.device("cuda:0" if self.real else "cpu")
        self.cores = usable_cores() if self.real else 1
        self.resources = TrialResources(threads=min(self.cores, 8), gpus=float(self.real))
        self.labels = made_up.write_dataset(size, Path("images"))

    def settings(self, method):
        # The backbone is the default ResNet-18. Two views keep the bank small, and do not change the work in an epoch.
        settings = {"protocol.words": "random", "protocol.views": 2, "paths.cache": Path("cache").absolute().as_posix()}
        if not self.real:
            toy = {"protocol.image_size": 32, "train.batch_size": 16}
            return settings | toy | {"preset": self.size.preset}
        return settings | {"preset": self.size.preset if method == "oadis" else "mit-states"}

    def banked(self, method, more=None):
        """Returns an experiment whose feature banks are filled, and its feature extractor."""
        plan = Plan(make_sweep_spec([method], [self.labels], self.settings(method) | (more or {}), 1))
        experiment = plan.experiments[0].experiment
        fill_banks(plan.workspace, [experiment], lambda *_: None, [self.device])
        return experiment, plan.workspace.extractor(experiment.settings.protocol)

    def timed(self, work, repeats=1):
        """Returns the median seconds of `work` after one warm-up call, including the wait for the device."""

        def work_and_synchronize():
            work()
            torch.get_device_module(self.device).synchronize()

        work_and_synchronize()
        return timed(work_and_synchronize, repeats)

    def epoch_seconds(self, experiment):
        """Returns the seconds of a warm epoch, and the reason if the step could not be compiled."""
        with prepared_process(self.resources), Trainer(experiment, 0, Rank(self.resources)) as trainer:
            trainer.train_epoch(0)
            compiled = trainer.optimization.compiled
            return self.timed(functools.partial(trainer.train_epoch, 1), 3), compiled and compiled.refusal


def _captured(step, device):
    """Captures the step as a CUDA graph, following torch's notes on CUDA graphs. On a CPU, returns the step."""
    if device.type != "cuda":
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _replay_seconds(bench, experiment):
    """Times forward, backward and Adam on a batch that is already on the device, for one epoch's steps."""
    with prepared_process(bench.resources), Trainer(experiment, 0, Rank(bench.resources)) as trainer:
        model, steps = trainer.model.train(), len(trainer.steps)
        model.method.start_epoch(1)
        ((batch, _),) = trainer.loader.batches(trainer.sampler.epoch(1), [trainer.steps[0][0].places])
        optimizer = torch.optim.Adam(model.parameters(), 1e-5, weight_decay=5e-5, fused=True, capturable=bench.real)

        def step():
            optimizer.zero_grad()
            sum(model(batch).values()).backward()
            optimizer.step()

        replay = _captured(step, bench.device)
        return bench.timed(lambda: [replay() for _ in range(steps)])


def epochs(bench):
    for method in ("compcos", "oadis") if bench.real else ("compcos",):
        plain, _ = bench.banked(method)
        bare = _replay_seconds(bench, plain)
        backend = "inductor" if bench.real else "aot_eager"
        to_compile, _ = bench.banked(method, {"train.compile": True, "train.compile_backend": backend})
        compiled, refusal = bench.epoch_seconds(to_compile)
        eager, _ = bench.epoch_seconds(plain)
        with mock.patch.object(stores, "SHARE_FOR_A_BANK", 0):
            streamed, _ = bench.epoch_seconds(plain)
        report(
            f"A {method} epoch at {bench.size.name}, against the bare replay of its steps",
            f"replay {bare:.4g} s, compiled {compiled:.4g} s, {compiled / bare:.3g}x; "
            f"eager {eager:.4g} s, and {streamed:.4g} s with the bank streaming"
            + (f"; NOT compiled: {refusal}" if refusal else ""),
        )


def oadis(bench):
    experiment, extractor = bench.banked("oadis")
    network = copy.deepcopy(extractor.backbone.network)
    baseline = Baseline(experiment, network, bench.device).epoch_seconds(bench.cores, 2 * bench.cores)
    work = f"An OADis epoch at {bench.size.name}, against the baseline with {bench.cores} loader workers"
    report_ratio(work, baseline, bench.epoch_seconds(experiment)[0])


def bank(bench):
    experiment, extractor = bench.banked("compcos")
    everything, count = experiment.dataset.images("train"), 2048 if bench.real else 4
    images = ImageSet("some", everything.paths[:count], everything.keys[:count])
    size = extractor.image_size
    viewing = Viewing(Framing.imagenet(size), 16)
    empty = extractor.bank(Path("timed"), images, viewing)
    backbone = copy.deepcopy(extractor.backbone).to(bench.device)
    pixels = torch.zeros(
        bank_builder.pass_size(bench.device, size), size, size, 3, dtype=torch.uint8, device=bench.device
    )
    decode = functools.partial(
        bank_builder.Build(empty, images, viewing, {}, extractor.name, lambda *_: None).pixels, make=ViewMaker(viewing)
    )
    with bank_builder.exact_and_single_threaded(), torch.inference_mode(), ThreadPoolExecutor(usable_cores()) as pool:
        bare = len(pixels) / bench.timed(lambda: backbone(pixels), 9)
        decoding = 16 * count / timed(lambda: list(pool.map(lambda chunk: len(decode(chunk)), empty.chunks)))
    ours = (
        16 * count / timed(lambda: extractor.fill(empty, images, viewing, ["maps"], lambda *_: None, on=[bench.device]))
    )
    report(
        f"Building the bank from {bench.size.picture[0]} x {bench.size.picture[1]} JPEGs",
        f"bare backbone {bare:.0f} views/s, bare decoding {decoding:.0f}, ours {ours:.0f}, "
        f"{ours / min(bare, decoding):.2f}",
    )


SECTIONS = [bank, oadis, epochs]


def run(sections):
    """Runs the sections in the working folder. `bank` runs only once, as it does not depend on the dataset."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    failed = []
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=first_gpu, TORCH_HOME=str(Path("torch").absolute())):
        if torch.cuda.is_available():
            report("GPU", f"{torch.cuda.get_device_name()}, with {usable_cores()} cores and torch {torch.__version__}")
            sizes = [made_up.MIT_STATES, made_up.VAW_CZSL]
        else:
            report("No GPU", "the same code runs at a toy size, and its results mean nothing")
            sizes = [made_up.TOY]
        made_up.write_resnet(os.environ["TORCH_HOME"])
        for size in sizes:
            if wanted := [section for section in sections if section is not bank or size is sizes[0]]:
                with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch, chdir(scratch):
                    bench = Bench(size)
                    for section in wanted:
                        try:
                            section(bench)
                        except Exception:  # the other sections are still worth running
                            traceback.print_exc()
                            failed.append(section.__name__)
    if failed:
        raise SystemExit(f"These sections failed: {', '.join(failed)}")
