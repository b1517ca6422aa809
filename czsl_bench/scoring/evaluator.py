"""Evaluates a model on val or test. The images are divided among the ranks."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress

import torch
from torch import Tensor

from czsl_bench.evaluation.metrics import auc
from czsl_bench.evaluation.summary import Summary
from czsl_bench.experiments.readers import open_reader
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.features.stores import InputReader
from czsl_bench.model import checkpoints
from czsl_bench.model.module import Model
from czsl_bench.runtime.rank import Rank
from czsl_bench.scoring import blockwise, rules
from czsl_bench.scoring.summarizing import summarize


class Evaluator:
    """Scores one model on the splits of its experiment. All ranks must make the same calls."""

    def __init__(self, experiment: ExperimentSpec, model: Model, rank: Rank, pool: Executor) -> None:
        self.experiment = experiment
        self.model = model
        self.rank = rank
        self.pool = pool
        self.readers: dict[str, InputReader] = {}

    def reader(self, split_name: str) -> InputReader:
        """Returns the reader of a split, which is opened at its first use."""
        if split_name not in self.readers:
            self.readers[split_name] = open_reader(
                self.experiment, split_name, self.rank.device, self.pool, self.rank.gpu_share
            )
        return self.readers[split_name]

    def other_true_pairs(self, split_name: str, rows: Tensor) -> Tensor | None:
        """Returns the additional true pairs of these images in the form that a Reducer takes, or None."""
        dataset = self.experiment.dataset
        # The header is checked too, because the dataset of a search lacks the test images.
        wanted = dataset.has_other_pairs or self.experiment.run.filtered
        return torch.tensor(dataset.other_indices(split_name))[rows].to(self.rank.device) if wanted else None

    def rebuild_model(self, weights: Mapping[str, Tensor]) -> Model:
        """Replaces the model by a newly built one with these weights, and returns it."""
        seed = self.model.method.task.seed
        del self.model  # two copies of a backbone may not fit
        self.model = self.experiment.model_spec.restored(seed, self.rank.device, weights)
        return self.model

    def summaries(self, split_name: str, options: Sequence[float | None] = (None,)) -> list[Summary]:
        """Scores a split, and returns a summary for each test-time option.

        Raises BrokenRule if scoring changes the model, or if a score depends on the other images or pairs in its block.
        The latter is checked for the first option.
        """
        rank = self.rank
        reader = self.reader(split_name)
        rows = torch.arange(len(self.experiment.dataset.split.rows(split_name))).tensor_split(rank.count)[rank.index]

        def score_again(positions: Tensor, pairs: Tensor) -> Tensor:
            embedded = blockwise.embed_images(self.model, reader, rows[positions])
            return blockwise.all_scores(self.model.method, embedded, pairs, options[0])

        blockwise.start(self.model)
        before = checkpoints.snapshot(self.model.state_dict())
        mine = None
        fault = None
        if len(rows):
            mine = self._summarize(split_name, rows, options)
            if fault := rules.changed_state(self.model, before):
                with suppress(RuntimeError):  # scoring may have changed a tensor's shape
                    self.model.load_state_dict(before)
            else:
                fault = rules.dependent_scores(score_again, mine[0])
        self.raise_if_any_rank_failed(fault)
        shards = [shard for shard in rank.gather(mine) if shard]
        return [Summary.joined(parts) for parts in zip(*shards, strict=True)]

    def _summarize(self, split_name: str, rows: Tensor, options: Sequence[float | None]) -> list[Summary]:
        split = self.experiment.dataset.split
        method = self.model.method
        labels = split.labels[split.rows(split_name)][rows.numpy()]
        unseen = split.unseen(self.experiment.settings.protocol.world, split_name)
        others = self.other_true_pairs(split_name, rows)
        by_group = []
        for group in blockwise.embed_in_groups(self.model, self.reader(split_name), rows):
            own_others = None if others is None else others[group.rows]
            by_group.append(
                summarize(
                    method, group.embeddings, labels[group.rows], split, unseen, options, own_others, group.pair_cache
                )
            )
        return [Summary.joined(groups) for groups in zip(*by_group, strict=True)]

    def raise_if_any_rank_failed(self, fault: str | None) -> None:
        """Raises BrokenRule on all ranks if any rank has found a fault."""
        faults = [each for each in self.rank.gather(fault) if each]
        if faults:
            raise rules.BrokenRule(faults[0])

    def auc(self, summary: Summary) -> float:
        """Returns the AUC by which checkpoints and options are selected on this dataset."""
        return auc(summary.judged(self.experiment.run.filtered), self.experiment.dataset.k)

    @torch.no_grad()
    def options(self) -> list[float | None]:
        """Returns None, which stands for the plain scores, followed by the method's test-time options."""
        return [None, *map(float, self.model.eval().method.options())]

    def val_by_option(self) -> dict[float | None, Summary]:
        """Returns the val summary of the plain scores and of each test-time option."""
        options = self.options()
        return dict(zip(options, self.summaries("val", options), strict=True))

    def evaluate_final(
        self, val: Mapping[float | None, Summary] | None = None
    ) -> tuple[float | None, dict[str, Summary]]:
        """Chooses the test-time option on val, then scores test once."""
        val = val or self.val_by_option()
        option = max(val, key=lambda option: self.auc(val[option]))
        return option, {"val": val[option], "test": self.summaries("test", [option])[0]}
