"""The Python API: run experiments, read their results, load trained models, and evaluate your own scores."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from czsl_bench.errors import UserError
from czsl_bench.scripting.parent import listed_names, sweep_in_child

if TYPE_CHECKING:
    from pandas import DataFrame

    from czsl_bench.config.precedence import UserSettings
    from czsl_bench.data.dataset import Dataset
    from czsl_bench.inference.loaded import LoadedRun
    from czsl_bench.scripting.torch_dataset import SplitDataset

Name = str | PathLike[str]
Datasets = str | Sequence[str] | None


def run(
    methods: Name | Sequence[Name] = (),
    datasets: Name | Sequence[Name] = (),
    *,
    seeds: int | None = None,
    settings: Mapping[str, Any] | None = None,
    suite: Name | None = None,
    tuned: bool = False,
    rescore: bool | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    name: str | None = None,
    processes: int = 1,
    cpus_per_trial: int | None = None,
    gpus_per_trial: float | None = None,
    address: str | None = None,
    stall_timeout: float | None = None,
    no_ray: bool = False,
) -> "DataFrame":
    """Trains and evaluates methods on datasets, as `czsl-bench run` does. Finished seeds are not run again.

    The work runs in a separate process, so your Ray, signal handlers and torch settings stay unchanged.

    Args:
        methods: One or more methods. Each is a name, or the path of a Python file.
        datasets: One or more datasets. Each is a name, a folder in the standard layout, or a labels CSV.
        seeds: The number N of seeds. Each experiment runs the seeds 0 to N - 1. The default is 3, or the suite's
            number.
        settings: Values by their dotted keys, such as `{"train.epochs": 5}`. They override presets and bench.toml.
        suite: The name or path of a suite, which lists methods, datasets and variants.
        tuned: Whether to use the settings that `czsl-bench tune` chose.
        rescore: Whether to also score each seed's model in the other world, as a new experiment.
        grid: A list of values for each key, such as `{"train.lr": [1e-3, 1e-4]}`. Each combination is one experiment.
        name: A name for the experiment, which `load` and the commands then accept.
        processes: The number of data-parallel processes, one for each device, that train one seed.
        cpus_per_trial: The number of CPU cores for one seed. The default is `processes` or, with GPUs, their share of
            the cores.
        gpus_per_trial: The number of GPUs for one seed: 0, a fraction, or `processes`. The default is `processes` if
            there are GPUs.
        address: The "HOST:PORT" of a running Ray cluster, or "auto". By default, the seeds run on this machine.
        stall_timeout: A seed is stopped if it takes no step for this many seconds. The default is 900.
        no_ray: Whether to train the seeds one after another without Ray, as is always done on Windows and macOS.

    Returns:
        A DataFrame with one row for each of these experiments, and the same columns as `load_results` gives.

    Raises:
        UserError: If the input is not valid or a seed fails. Finished seeds are kept.
    """
    numbers = {"seeds": seeds, "processes": processes, "cpus_per_trial": cpus_per_trial, "stall_timeout": stall_timeout}
    for option, number in numbers.items():
        if number is not None and number < 1:
            raise UserError(f"{option} must be at least 1, not {number}.")
    spec: dict[str, Any] = {
        "methods": listed_names(methods),
        "datasets": listed_names(datasets),
        "seeds": seeds,
        "overrides": dict(settings or {}),
        "suite": suite,
        "tuned": tuned,
        "rescore": rescore,
        "grid": grid,
        "name": name,
        "processes": processes,
    }
    resource_options = {
        "cpus_per_trial": cpus_per_trial,
        "gpus_per_trial": gpus_per_trial,
        "address": address,
        "stall_timeout": stall_timeout,
        "no_ray": no_ray,
    }
    answer = sweep_in_child(spec, resource_options)
    return _frame(Path(answer["runs"]), None, False, answer["identities"])


def load_results(runs: Name | None = None, *, dataset: Datasets = None, per_seed: bool = False) -> "DataFrame":
    """Reads the stored results into a pandas DataFrame.

    Args:
        runs: The folder that holds the runs. The default is the setting `paths.runs`.
        dataset: The names of one or more datasets. By default, the results on all datasets are read.
        per_seed: Whether to return one row for each seed, in place of one row for each experiment.

    Returns:
        A DataFrame of the entries that `czsl-bench table --format json` prints or, with `per_seed`, of the finished
        seeds.
    """
    from czsl_bench.config.precedence import UserSettings

    return _frame(Path(runs) if runs else UserSettings.load().paths.runs, dataset, per_seed, None)


def load(
    run: Name,
    dataset: Name | None = None,
    seed: int | None = None,
    *,
    runs: Name | None = None,
    trust_source: bool = False,
) -> "LoadedRun":
    """Loads the trained model of a finished seed.

    Args:
        run: The name, id or folder of an experiment, or the path of a pack.
        dataset: The dataset's name, if the method was run on several datasets. If the dataset has moved, its path.
        seed: The seed to load. The default is the lowest finished seed.
        runs: The folder that holds the runs. The default is the setting `paths.runs`.
        trust_source: Whether to run source code that you have not trained yourself, such as that of a pack.

    Returns:
        A `LoadedRun`, which has the trained method and its vocabulary, and which can embed and score images.

    Raises:
        UserError: If `run` does not name exactly one finished experiment, or if its source is not trusted.
    """
    from czsl_bench.config.precedence import UserSettings
    from czsl_bench.data.locations import name_of
    from czsl_bench.experiments.workspace import Workspace
    from czsl_bench.inference.loaded import LoadedRun
    from czsl_bench.inference.restore import RestoreOptions
    from czsl_bench.records.run_argument import select
    from czsl_bench.records.seed_folder import SeedFolder

    paths = UserSettings.load({"paths.runs": fspath(runs)} if runs else {}).paths
    data = fspath(dataset) if dataset and Path(dataset).expanduser().exists() else None
    # If both are paths, the dataset's name must not narrow the search, because its folder may have been renamed.
    both_are_paths = data is not None and os.path.exists(os.path.expanduser(run))
    name = name_of(fspath(dataset)) if dataset and not both_are_paths else None
    file, record = select(paths.runs, fspath(run), name, seed, trained=True).finished()[0]
    return LoadedRun(
        SeedFolder(file.parent), record, RestoreOptions(data, None, lambda _: trust_source), Workspace(paths)
    )


def dataset(
    name: Name,
    split: str,
    *,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    transform: Callable[[Any], Any] | None = None,
) -> "SplitDataset":
    """Returns one split of a dataset as a torch Dataset, with the views that the harness gives to every method.

    Args:
        name: A dataset's name, a folder in the standard layout, or a labels CSV.
        split: "train", "val" or "test".
        settings: Keys of `protocol` and `paths`, such as `{"protocol.world": "open"}`. They override bench.toml.
        seed: The seed that decides each training image's view in each epoch, and which images `protocol.shots` keeps.
        transform: A function of the uint8 [3, H, W] pixels. By default they are normalised as for ImageNet.

    Returns:
        A `SplitDataset`. Each item is a `Sample`, with the image and the indices of its attribute, object and pair.
    """
    from czsl_bench.data.split import SPLITS
    from czsl_bench.experiments.presets import chosen_protocol
    from czsl_bench.experiments.workspace import Workspace
    from czsl_bench.scripting.torch_dataset import SplitDataset, normalize_as_imagenet

    if split not in SPLITS:
        raise UserError(f"split must be 'train', 'val' or 'test', not {split!r}.")
    config = _dataset_settings(settings)
    workspace = Workspace(config.paths)
    loaded = workspace.dataset(fspath(name))[1]
    protocol = chosen_protocol(workspace, fspath(name), config)
    return SplitDataset(loaded, split, protocol, workspace.viewing(protocol), seed, transform or normalize_as_imagenet)


def evaluate(
    scores: Any,
    labels: Any = None,
    pairs: Any = None,
    seen: Any = None,
    *,
    dataset: "Name | SplitDataset | None" = None,
    split: str | None = None,
    world: str | None = None,
    images: Any = None,
    also: Any = None,
    all_candidates: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    """Computes the benchmark's metrics from a matrix of scores.

    With `dataset` and no other array, the rows of `scores` are the images of `czsl_bench.dataset(dataset, split)` in
    its order, and the columns are its `pairs`. For any other order, give `labels` and `pairs` too.

    Args:
        scores: A tensor or an array [images, candidates], or an iterable of its batches of rows.
        labels: [images] indices into `pairs`.
        pairs: [candidates, 2] attributes and objects, as names or as indices.
        seen: [candidates] booleans, which are true for the training pairs. A dataset can supply them.
        dataset: A dataset's name or path, or what `czsl_bench.dataset` returned. Only its candidates are then used.
        split: "val" or "test".
        world: "closed" or "open". It needs `dataset`.
        images: [images] file names. They are used to check the labels against the dataset.
        also: [images, candidates] booleans, which are true for an image's other true pairs.
        all_candidates: Without `dataset`, also count the unseen pairs that have no image, as the open world does.
        settings: Keys of `protocol` and `paths`, as for `czsl_bench.dataset`.


    Returns:
        The metrics in percent, under the keys of `czsl-bench evaluate --json`, such as "auc@1".

    Raises:
        UserError: If the arrays do not fit each other or the dataset, or if a score is NaN or infinite.
    """
    from czsl_bench.scripting import evaluating

    arrays = {"labels": labels, "pairs": pairs, "seen": seen, "images": images, "also": also}
    given = {name: value for name, value in arrays.items() if value is not None}
    if dataset is None:
        dataset_options = {"split": split, "world": world, "settings": settings}
        if needless := [name for name, value in dataset_options.items() if value]:
            raise UserError(f"{needless[0]}= needs dataset=. To count every pair, give all_candidates=True.")
        return evaluating.without_dataset(scores, given, all_candidates)
    if all_candidates:
        raise UserError("dataset= chooses the candidates, so it cannot go with all_candidates=True. Give world='open'.")
    if world not in (None, "closed", "open"):
        raise UserError(f"world must be 'closed' or 'open', not {world!r}.")
    if given and (absent := [name for name in ("labels", "pairs") if name not in given]):
        raise UserError(
            f"{next(iter(given))}= needs {absent[0]}=. Give both labels= and pairs= for your own order, or give "
            "neither for the order of czsl_bench.dataset."
        )
    loaded, split, set_world = _dataset_to_evaluate(dataset, split, settings)
    if split not in ("val", "test") and not (given and split is None):
        raise UserError(f"split must be 'val' or 'test', not {split!r}.")
    if given:
        return evaluating.in_callers_order(scores, given, loaded, split, world or set_world)
    return evaluating.in_own_order(scores, loaded, str(split), world or set_world or "closed")


def _dataset_to_evaluate(
    dataset: "Name | SplitDataset", split: str | None, settings: Mapping[str, Any] | None
) -> tuple["Dataset", str | None, str | None]:
    """Returns the dataset, the split, and the world if a setting or the dataset's card gives one."""
    from czsl_bench.api import Method
    from czsl_bench.config.cards import MethodCard
    from czsl_bench.config.precedence import Source, UserSettings
    from czsl_bench.experiments.workspace import Workspace
    from czsl_bench.scripting.torch_dataset import SplitDataset

    if isinstance(dataset, SplitDataset):
        if settings or split not in (None, dataset.split_name):
            raise UserError(
                f"dataset= is already the {dataset.split_name} split, with its settings. Leave out the others."
            )
        return dataset.source, dataset.split_name, dataset.world
    if not isinstance(dataset, str | PathLike):
        raise UserError("dataset must be a name, a path, or what czsl_bench.dataset returned.")
    config = _dataset_settings(settings)
    location, loaded = Workspace(config.paths).dataset(fspath(dataset))
    sources = tuple(
        Source(source.name, {key: value for key, value in source.values.items() if key == "protocol.world"})
        for source in config.sources
    )
    protocol = UserSettings(sources).resolve("", MethodCard(), Method.Config, location.name, location.card).protocol
    return loaded, split, protocol.world if "world" in protocol.model_fields_set else None


def _dataset_settings(settings: Mapping[str, Any] | None) -> "UserSettings":
    from czsl_bench.config.precedence import UserSettings

    config = UserSettings.load(settings)
    if ignored := config.sources[-1].outside(("protocol.", "paths.")):
        raise UserError(f"settings has {ignored[0]}, but a dataset depends only on protocol.* and paths.*.")
    return config


def _frame(runs: Path, dataset: Datasets, per_seed: bool, identities: Collection[str] | None) -> "DataFrame":
    from pandas import DataFrame

    from czsl_bench.reporting.leaderboard import Leaderboard
    from czsl_bench.reporting.result_dicts import experiment_dicts, seed_dicts

    board = Leaderboard.read(runs, dataset, identities=identities)
    for problem in board.problems:
        warnings.warn(problem, stacklevel=3)
    return DataFrame(seed_dicts(board) if per_seed else experiment_dicts(board))
