"""Opens the inputs of one split of an experiment: its feature bank, or else its image files."""

from concurrent.futures import Executor

import torch

from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.features.backbones import backbone_of
from czsl_bench.features.stores import BankStore, InputReader, PixelStore, Store
from czsl_bench.runtime import heartbeat


def open_reader(
    experiment: ExperimentSpec,
    split_name: str,
    device: torch.device,
    pool: Executor,
    gpu_share: float = 1.0,
    workers: int = 1,
) -> InputReader:
    """Returns a reader for one split. It reads the split's feature bank if there is one, and otherwise its images."""
    spec = experiment.model_spec
    protocol = experiment.settings.protocol
    images = experiment.dataset.images(split_name)
    kinds = spec.frozen_kinds
    store: Store
    if split_name in experiment.banks:
        store = BankStore(experiment.banks[split_name], kinds, device, pool, gpu_share, heartbeat.beat)
    else:
        frozen = backbone_of(protocol).to(device) if kinds else None
        store = PixelStore(images, experiment.viewing.for_split(split_name), frozen, device, pool, workers)
    return InputReader(store, spec.stored_inputs, images.keys, device)
