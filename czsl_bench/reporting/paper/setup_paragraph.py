"""Writes setup.tex: a paragraph on the protocol, the seeds, the model selection, the hardware and the versions."""

from collections.abc import Iterable, Iterator, Sequence

from czsl_bench.errors import pluralize, printable
from czsl_bench.records.formats import Record
from czsl_bench.records.result_set import ResultSet, grouped
from czsl_bench.reporting.layout.notes import join_names
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.paper.board import PaperBoard

_PROGRAMS = {"czsl-bench": "czsl-bench", "torch": "PyTorch", "python": "Python"}


def setup_sentences(board: PaperBoard) -> list[str]:
    """Returns the paragraph's sentences, all based on the records. `board` holds all experiments of the suite."""
    results = [result for result in board.suite.results if result.records]
    records = [record for result in results for record in result.records.values()]
    sentences = [*_protocols(board), *_training(results), *_alternatives(board, results), *_machines(records)]
    return list(map(printable, sentences))


def _protocols(board: PaperBoard) -> Iterator[str]:
    for description, rankings in grouped(board.rankings, _in_full_words).items():
        datasets = join_names([board.dataset_title(ranking.dataset) for ranking in rankings])
        is_shared = all(len(own.results) == _on_dataset(board, own.dataset) for own in rankings)
        names = dict.fromkeys(board.family(result) for ranking in rankings for result in ranking.results)
        subject = "all methods" if is_shared else join_names(list(names))
        yield f"On {datasets}, we evaluated {subject} in {description}."


def _in_full_words(ranking: Ranking) -> str:
    """Returns a ranking's protocol as the end of a sentence. Tables have a shorter form."""
    phrases = dict(ranking.phrases)
    world = phrases.pop("world")
    protocol = ranking.protocol
    phrases["backbone"] = f"the backbone {phrases['backbone']}"
    phrases["image_size"] = f"images of {protocol['image_size']} pixels"
    if protocol["views"] == "fresh":
        phrases["views"] = "a new augmented view of a training image each time"
    elif protocol["views"]:
        phrases["views"] = f"{pluralize(protocol['views'], 'augmented view')} of each training image"
    phrases["words"] = f"{phrases['words'].removeprefix('words: ')} word vectors"
    usual = [phrases.pop(key) for key in ("backbone", "image_size", "views", "words")]
    others = "".join(f"; {phrase}" for phrase in phrases.values())
    return f"the {world}, with {join_names(usual)}{others}"


def _on_dataset(board: PaperBoard, dataset: str) -> int:
    return sum(len(ranking.results) for ranking in board.rankings if ranking.dataset == dataset)


def _training(results: Sequence[ResultSet]) -> Iterator[str]:
    trained = [result for result in results if result.takes_steps and result.settings["train.epochs"]]
    if trained:
        epochs = _span((result.settings["train.epochs"] for result in trained), "epoch")
        batch = _span((result.settings["train.batch_size"] for result in trained), "image")
        seeds = _span((len(result.records) for result in trained), "seed")
        metrics = " or ".join(sorted({result.headline().name("validation") for result in trained}))
        yield f"Models were trained for {epochs} in batches of {batch}, with {seeds} for each experiment."
        yield f"For each seed, we report the checkpoint with the best {metrics}, and we give the mean over the seeds."
    if any(result.marks.rescored for result in results):
        yield "The same checkpoints were also scored in the other world."
    if any(not result.marks.trained for result in results):
        yield "Methods with nothing to train ran once."


def _alternatives(board: PaperBoard, results: Sequence[ResultSet]) -> Iterator[str]:
    for method, own in grouped(results, lambda result: result.method).items():
        title = board.names.get(method) or board.cards.title(method)
        if max(result.alternatives for result in own) > 1:
            settings = _span((result.alternatives for result in own), "configuration")
            yield f"These experiments include {settings} of {title} for each dataset and protocol."
        if trials := [result.marks.tuned.trials for result in own if result.marks.tuned]:
            yield f"The settings of {title} come from a search on the validation split, of {_span(trials, 'trial')}."


def _machines(records: Sequence[Record]) -> Iterator[str]:
    devices = {str(record.hardware["device"]) for record in records if "device" in record.hardware}
    if devices:
        yield f"The experiments ran on {join_names(sorted('CPUs' if name == 'cpu' else name for name in devices))}."
    versions = {
        title: sorted({record.versions[key] for record in records if key in record.versions})
        for key, title in _PROGRAMS.items()
    }
    if programs := [f"{title} {' / '.join(found)}" for title, found in versions.items() if found]:
        yield f"We used {join_names(programs)}."


def _span(numbers: Iterable[int], noun: str) -> str:
    least, *others = sorted(set(numbers))
    return f"{least:,} to {pluralize(others[-1], noun)}" if others else pluralize(least, noun)
