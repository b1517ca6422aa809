"""Measures start-up time, large inputs, and memory in the open world."""

import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.common import command, made_up_vocabulary, model_spec, report, timed
from czsl_bench.files import write_atomically
from czsl_bench.records.experiment_names import SuiteRun, move_names
from czsl_bench.records.scanning import scan
from czsl_bench.sweeps.suite_file import Suite
from czsl_bench.system import peak_memory

_SECONDS_OF_SCORING = 8


def _in_a_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def tables(_):
    report("--help", f"{timed(lambda: command('--help'), 7):.2f} s")
    record = json.loads(
        next((Path(__file__).parent.parent / "leaderboards" / "fashion").rglob("result.json")).read_text()
    )
    for records in (100, 10_000):
        for number in range(records):
            folder = Path(f"tables-{records}", str(number))
            folder.mkdir(parents=True)
            record["metrics"]["test"]["auc@1"] = number * 7 % 50
            record["content"]["split"] = record["dataset"] = f"dataset-{number // 100}"
            (folder / "result.json").write_text(
                json.dumps(record | {"method": f"method-{number // 5 % 20}", "seed": number % 5}, indent=1)
            )
        seconds = timed(
            lambda records=records: command("table", settings={"paths.runs": f"tables-{records}"}),
            3 if records < 1000 else 1,
        )
        report(f"table, {records:,} records", f"{seconds:.2f} s")
    _paper_from_a_suite(record)


def _paper_from_a_suite(record):
    """The suite has 300 records: ten methods in two variants, on three datasets. The other 700 are not its own."""
    methods, datasets, rates = [f"method-{at}" for at in range(10)], ["first", "second", "third"], (0.1, 0.2)
    text = f"methods = {methods}\ndatasets = {datasets}\nseeds = 5\n"
    text += "".join(f"[variants.rate-{at}]\ntrain.lr = {rate}\n" for at, rate in enumerate(rates))
    text += "".join(f"[tables.t{at}]\nwidth = 'page'\naverage = true\n" for at in range(5))
    text += "[plots.rates]\nx = 'lr'\nwhere = 'method=method-0,method-1'\n"
    text += "[plots.curves]\nshow = 'curves'\ndatasets = 'first'\n"
    write_atomically(Path("suite.toml"), text)
    suite, runs = Suite.read(Path("suite.toml")), Path("paper-records")
    cells = itertools.product((*rates, 1, 2, 3, 4, 5), datasets, methods, range(5))
    for number, (rate, dataset, method, seed) in enumerate(itertools.islice(cells, 1000)):
        record["settings"]["train"]["lr"], record["content"]["split"] = rate, dataset
        (folder := runs / str(number)).mkdir(parents=True)
        own = record | {"method": method, "dataset": dataset, "seed": seed}
        (folder / "result.json").write_text(json.dumps(own, indent=1), encoding="utf-8")
    suite_runs = []
    for result in scan(runs).experiments:
        if (rate := result.settings["train.lr"]) in rates:
            place = {"variant": f"rate-{rates.index(rate)}", "method": result.method, "dataset": result.run.dataset}
            facts = {"suite": "suite", "cell": "{}", "rescored": False, "id": result.identity, "seeds": 5}
            digest = suite.settings_digest(**place)
            suite_runs.append(SuiteRun(**place, **facts, settings=digest, dataset_as_given=result.run.dataset))
    move_names(runs, [], suite_runs)
    before = os.times()
    command("paper", "suite.toml", "--output", "paper-files", settings={"paths.runs": runs})
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    report("paper, five tables and two plots beside 1,000 records", f"{seconds:.2f} CPU s")


def _load(path):
    from czsl_bench.data.labels_csv import read_labels

    before = peak_memory()
    return timed(lambda: read_labels(path)), peak_memory() - before


def labels(_):
    for rows in (100_000, 1_000_000):
        lines = (
            f"images/{n:08}.jpg,Attr {n % 401},Object {n % 53},{('train', 'val', 'test')[n % 3]}\n" for n in range(rows)
        )
        Path("labels.csv").write_text("image,attr,obj,set\n" + "".join(lines))
        seconds, memory = _in_a_new_process(_load, Path("labels.csv"))
        report(f"A labels file of {rows:,} rows", f"{seconds:.2f} s, {memory / 1e6:.0f} MB")


def _score_open_world(name, limit):
    import numpy as np
    import torch

    from czsl_bench.data.split import Split
    from czsl_bench.launch.process import prepared_process
    from czsl_bench.runtime.rank import TrialResources
    from czsl_bench.scoring import blockwise
    from czsl_bench.scoring.summarizing import summarize

    vocabulary = made_up_vocabulary(413, 674, 5592, 0)
    done = 0
    model = model_spec(name, vocabulary, {"protocol.world": "open"}).build(0, torch.device("cpu")).eval()
    split = Split(vocabulary.attrs, vocabulary.objs, {"train": vocabulary.seen @ [674, 1]}, Path(), *[np.zeros(0)] * 3)
    score = model.method.score

    def score_until_the_limit(images, pairs):
        nonlocal done
        if time.monotonic() > started + limit:
            raise TimeoutError
        done += blockwise._count(images) * blockwise._count(pairs)
        return score(images, pairs)

    model.method.score = score_until_the_limit
    with prepared_process(TrialResources()), torch.no_grad(), suppress(TimeoutError):
        map_shape = (7, 7) if model.needs.maps else ()
        x = torch.rand(blockwise.EMBEDDED_AT_ONCE, 512, *map_shape)
        images = blockwise._rows(model.method.embed_images(x), torch.arange(5000) % len(x))
        started = time.monotonic()
        summarize(model.method, images, np.arange(5000) * 50, split, split.unseen("open"), [None])
    return peak_memory(), done / (5000 * 278_362), time.monotonic() - started


def open_world(_):
    for name in ("compcos", "oadis", "attrop", "labelembed-plus", "tmn", "symnet", "graphemb"):
        memory, share, seconds = _in_a_new_process(
            _score_open_world, name, 600 if name == "compcos" else _SECONDS_OF_SCORING
        )
        report(
            f"{name}, 5,000 images by 278,362 pairs",
            f"peak {memory / 1e9:.2f} GB, {share:.2%} scored in {seconds:.0f} s",
        )


def thresholds(_):
    """Measures what 50 thresholds cost CompCos in C-GQA's open world, on as many images as its val split has."""
    (plain, _), (fifty, memory) = _fastest_runs((0, 0), ("authors", 0))
    report("C-GQA's open world with no threshold, and with 50", f"{plain:.1f} s, {fifty:.1f} s, {fifty / plain:.2f}x")
    report("The same with 50, peak memory", f"{memory / 1e6:.0f} MB")


def filtered(_):
    """Measures what filtered metrics and group accuracies cost, when each image has three other true attributes."""
    (plain, _), (more, memory) = _fastest_runs((0, 0), (0, 3))
    report("C-GQA's open world with the standard metrics, and all", f"{plain:.1f} s, {more:.1f} s, {more / plain:.2f}x")
    report("The same with all, peak memory", f"{memory / 1e6:.0f} MB")


def _fastest_runs(*cases):
    """Returns the faster of two alternating runs of each case, because a shared machine's speed drifts."""
    rounds = [[_in_a_new_process(_under_thresholds, *case) for case in cases] for _ in range(2)]
    return [min(runs) for runs in zip(*rounds, strict=True)]


def _under_thresholds(count, other_attrs):
    import numpy as np
    import torch

    from czsl_bench.data.split import Split
    from czsl_bench.evaluation import metrics
    from czsl_bench.launch.process import prepared_process
    from czsl_bench.runtime.rank import TrialResources
    from czsl_bench.scoring.summarizing import summarize

    vocabulary = made_up_vocabulary(413, 674, 5592, 0)
    settings = {"protocol.world": "open", "method.thresholds": count}
    method = model_spec("compcos", vocabulary, settings).build(0, torch.device("cpu")).eval().method
    split = Split(vocabulary.attrs, vocabulary.objs, {"train": vocabulary.seen @ [674, 1]}, Path(), *[np.zeros(0)] * 3)
    with prepared_process(TrialResources()), torch.no_grad():
        images = method.embed_images(torch.randn(7280, 512))
        started = time.process_time()
        labels = np.random.default_rng(0).integers(413 * 674, size=7280)
        others = split.decode((labels[:, None] + 674 * 50 * np.arange(1, other_attrs + 1)).ravel() % (413 * 674))
        others = torch.tensor(others).view(7280, -1, 2) if other_attrs else None
        found = summarize(method, images, labels, split, split.unseen("open"), [None, *method.options()], others)[0]
        metrics.metrics(found)
        if other_attrs:
            metrics.group_accuracies(found, split.groups(labels, "val", "open"))
    return time.process_time() - started, peak_memory()


def paper(_):
    """Measures `embed` and `--by attr` for CompCos, on 13,000 small test images with C-GQA's vocabulary."""
    from benchmarks import made_up

    size = made_up.Size("C-GQA's", "cgqa", 413, 674, 5592, (1252, 923), (5592, 2504, 13_000), (40, 30))
    labels = made_up.write_dataset(size, Path("paper-images"))
    settings = ["protocol.backbone=tiny", "protocol.words=random", "protocol.image_size=32", "protocol.views=0"]
    settings += ["train.epochs=1", "preset=cgqa"]
    write_atomically(Path("bench.toml"), '[paths]\nruns = "paper-runs"\ncache = "paper-cache"\n')
    train = ["train", "--method", "compcos", "--dataset", labels, *(f"--set={each}" for each in settings)]
    subprocess.run([sys.executable, "-m", "czsl_bench", *train], check=True, capture_output=True)
    for work, name in ((_embedded, "embed of 13,000 images from their files"), (_by_attribute, "table --by attr")):
        started = time.perf_counter()
        memory = _in_a_new_process(work)
        report(name, f"{time.perf_counter() - started:.1f} s, {memory / 1e6:.0f} MB")
    Path("bench.toml").unlink()


def _embedded():
    import czsl_bench

    assert len(czsl_bench.load("compcos").embed(sorted(Path("paper-images").glob("*.jpg"))[:13_000]).vectors) == 13_000
    return peak_memory()


def _by_attribute():
    from czsl_bench.cli.main import cli

    cli(["table", "--by", "attr", "--output", "by-attribute.tex"], standalone_mode=False)
    return peak_memory()
