"""Measures `czsl_bench.evaluate` on random scores, on one thread.

python -m benchmarks.evaluate_function [speed] [memory]
"""

import sys
import time

import numpy as np
import torch

import czsl_bench
from benchmarks import literal
from benchmarks.common import made_up_vocabulary, report, report_ratio
from czsl_bench.system import peak_memory


def _cpu_seconds(work, repeats=1):
    seconds = []
    for _ in range(repeats):
        started = time.process_time()
        work()
        seconds.append(time.process_time() - started)
    return float(np.median(seconds))


def speed():
    """Compares the time with that of the literal evaluator, at the size of MIT-States' test split."""
    vocabulary, generator = made_up_vocabulary(115, 245, 1262, 400), np.random.default_rng(0)
    pairs, labels = np.concatenate([vocabulary.seen, vocabulary.unseen]), generator.integers(862, 1662, 12_995)
    scores = generator.normal(size=(len(labels), len(pairs))).astype(np.float32)
    scores[np.arange(len(labels)), labels] += 2.5
    scores, pairs, seen, labels = map(torch.from_numpy, (scores, pairs, np.arange(len(pairs)) < 1262, labels))
    baseline = _cpu_seconds(lambda: literal.evaluate(scores, pairs, seen, labels))
    for form, given in (("one tensor", scores), ("batches of 256", scores.split(256))):
        ours = _cpu_seconds(lambda given=given: czsl_bench.evaluate(given, labels, pairs, seen), 5)
        report_ratio(f"evaluate at MIT-States' test size, as {form} (CPU time)", baseline, ours)


def memory():
    """Measures C-GQA's open world: 5,098 test images and 413 x 674 candidates, which are 5.7 GB as one matrix."""
    generator = torch.manual_seed(0)
    pairs = torch.cartesian_prod(torch.arange(413), torch.arange(674))
    order = torch.randperm(len(pairs), generator=generator)
    seen = torch.zeros(len(pairs), dtype=torch.bool).index_fill(0, order[:5592], True)
    labels = order[torch.randint(5592 - 888, 5592 + 923, (5098,), generator=generator)]
    embeddings = torch.randn(len(pairs), 16, generator=generator)
    images = embeddings[labels] + torch.randn(len(labels), 16, generator=generator) / 2
    batches = (batch @ embeddings.T for batch in images.split(256))
    seconds = _cpu_seconds(lambda: czsl_bench.evaluate(batches, labels, pairs, seen, all_candidates=True))
    peak = f"a peak of {peak_memory() / 1e9:.2f} GB for the whole process"
    report("evaluate in C-GQA's open world, in batches of 256", f"{peak}, {seconds:.1f} s of CPU time with the scoring")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for section in (memory, speed):  # memory first, as the literal evaluator would raise the process's peak
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
