"""Start-up, large inputs, and memory in the open world."""

import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.common import command, made_up_vocabulary, model_spec, report, timed
from czsl_bench.system import peak_memory

_SECONDS_OF_SCORING = 8


def _in_a_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def tables(_):
    report("--help", f"{timed(lambda: command('--help'), 7):.2f} s (target 0.3 s)")
    record = json.loads(
        next((Path(__file__).parent.parent / "leaderboards" / "fashion").rglob("result.json")).read_text()
    )
    for records, target in ((100, 1.5), (10_000, 10)):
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
        report(f"table, {records:,} records", f"{seconds:.2f} s (target {target} s)")


def _load(path):
    from czsl_bench.data.labels import read_labels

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
    from czsl_bench.training import scoring
    from czsl_bench.training.rank import TrialResources
    from czsl_bench.training.summarizing import summarize

    vocabulary, done = made_up_vocabulary(413, 674, 5592, 0), 0
    model = model_spec(name, vocabulary, {"protocol.world": "open"}).build(0, torch.device("cpu")).eval()
    split = Split(vocabulary.attrs, vocabulary.objs, {"train": vocabulary.seen @ [674, 1]}, Path(), *[np.zeros(0)] * 3)
    score = model.method.score

    def score_until_the_limit(images, pairs):
        nonlocal done
        if time.monotonic() > started + limit:
            raise TimeoutError
        done += len(images) * len(pairs)
        return score(images, pairs)

    model.method.score = score_until_the_limit
    with prepared_process(TrialResources()), torch.no_grad(), suppress(TimeoutError):
        x = torch.rand(scoring.EMBEDDED_AT_ONCE, 512, *(7, 7) * model.needs.maps)
        images = model.method.embed_images(x)[torch.arange(5000) % len(x)]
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
    """CompCos on as many images as C-GQA's val has, in its open world."""
    (plain, _), (fifty, memory) = (_in_a_new_process(_under_thresholds, count) for count in (0, "authors"))
    report("C-GQA's open world with no threshold, and with 50", f"{plain:.1f} s, {fifty:.1f} s, {fifty / plain:.2f}x")
    report("The same with 50, peak memory", f"{memory / 1e6:.0f} MB")


def _under_thresholds(count):
    import numpy as np
    import torch

    from czsl_bench.data.split import Split
    from czsl_bench.launch.process import prepared_process
    from czsl_bench.training.rank import TrialResources
    from czsl_bench.training.summarizing import summarize

    vocabulary, settings = made_up_vocabulary(413, 674, 5592, 0), {"protocol.world": "open", "method.thresholds": count}
    method = model_spec("compcos", vocabulary, settings).build(0, torch.device("cpu")).eval().method
    split = Split(vocabulary.attrs, vocabulary.objs, {"train": vocabulary.seen @ [674, 1]}, Path(), *[np.zeros(0)] * 3)
    with prepared_process(TrialResources()), torch.no_grad():
        images, started = method.embed_images(torch.randn(7280, 512)), time.process_time()
        summarize(method, images, np.arange(7280) * 38, split, split.unseen("open"), [None, *method.options()])
    return time.process_time() - started, peak_memory()
