"""Evaluates a model on val or test, with the images shared out among the ranks."""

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
    def __init__(self, experiment: ExperimentSpec, model: Model, rank: Rank, pool: Executor) -> None:
        self.experiment, self.model, self.rank, self.pool = experiment, model, rank, pool
        self.readers: dict[str, InputReader] = {}

    def reader(self, part: str) -> InputReader:
        if part not in self.readers:
            self.readers[part] = open_reader(self.experiment, part, self.rank.device, self.pool, self.rank.gpu_share)
        return self.readers[part]

    def others(self, part: str, rows: Tensor) -> Tensor | None:
        """These images' other true pairs, as a Reducer takes them."""
        dataset = self.experiment.dataset
        wanted = dataset.has_other_pairs or self.experiment.run.filtered  # a search has no test images
        return torch.tensor(dataset.other_indices(part))[rows].to(self.rank.device) if wanted else None

    def renewed(self, weights: Mapping[str, Tensor]) -> Model:
        """A method that is built anew and given these weights takes the place of the present one."""
        seed = self.model.method.task.seed
        del self.model  # two copies of a backbone may not fit
        self.model = self.experiment.model_spec.restored(seed, self.rank.device, weights)
        return self.model

    def summaries(self, part: str, options: Sequence[float | None] = (None,)) -> list[Summary]:
        """Raises BrokenRule if scoring changes the model, or if the first option's scores depend on their block."""
        rank, reader = self.rank, self.reader(part)
        rows = torch.arange(len(self.experiment.dataset.split.rows(part))).tensor_split(rank.count)[rank.index]

        def score_again(some: Tensor, pairs: Tensor) -> Tensor:
            embedded = blockwise.embed_images(self.model, reader, rows[some])
            return blockwise.all_scores(self.model.method, embedded, pairs, options[0])

        blockwise.start(self.model)
        before, mine, fault = checkpoints.snapshot(self.model.state_dict()), None, None
        if len(rows):
            mine = self._summarize(part, rows, options)
            if fault := rules.changed_state(self.model, before):
                with suppress(RuntimeError):  # it may have changed a tensor's shape
                    self.model.load_state_dict(before)
            else:
                fault = rules.dependent_scores(score_again, mine[0])
        self.require_no(fault)
        shards = [shard for shard in rank.gather(mine) if shard]
        return [Summary.joined(parts) for parts in zip(*shards, strict=True)]

    def _summarize(self, part: str, rows: Tensor, options: Sequence[float | None]) -> list[Summary]:
        split, method = self.experiment.dataset.split, self.model.method
        labels = split.labels[split.rows(part)][rows.numpy()]
        unseen = split.unseen(self.experiment.settings.protocol.world, part)
        others = self.others(part, rows)
        by_group = []
        for group in blockwise.embed_in_groups(self.model, self.reader(part), rows):
            own_others = None if others is None else others[group.rows]
            by_group.append(
                summarize(
                    method, group.embeddings, labels[group.rows], split, unseen, options, own_others, group.pair_cache
                )
            )
        return [Summary.joined(groups) for groups in zip(*by_group, strict=True)]

    def require_no(self, fault: str | None) -> None:
        """On any rank."""
        if first := next(filter(None, self.rank.gather(fault)), None):
            raise rules.BrokenRule(first)

    def auc(self, summary: Summary) -> float:
        return auc(summary.judged(self.experiment.run.filtered), self.experiment.dataset.k)

    @torch.no_grad()
    def options(self) -> list[float | None]:
        return [None, *map(float, self.model.eval().method.options())]

    def val_by_option(self) -> dict[float | None, Summary]:
        """Under no test-time option, and under each that the method offers."""
        options = self.options()
        return dict(zip(options, self.summaries("val", options), strict=True))

    def evaluate_final(
        self, val: Mapping[float | None, Summary] | None = None
    ) -> tuple[float | None, dict[str, Summary]]:
        """Chooses the test-time option on val, then scores test once."""
        val = val or self.val_by_option()
        option = max(val, key=lambda option: self.auc(val[option]))
        return option, {"val": val[option], "test": self.summaries("test", [option])[0]}
