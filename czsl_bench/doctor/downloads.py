"""Reports which datasets, word vectors and pretrained weights are already on this machine."""

from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import constants

from czsl_bench.config.settings import Paths
from czsl_bench.data import locations
from czsl_bench.data.word_vectors import PUBLISHED
from czsl_bench.doctor import Finding
from czsl_bench.errors import UserError, list_names
from czsl_bench.plugins import registry


def data_findings(paths: Paths) -> Iterator[Finding]:
    """Yields a finding for each dataset, each file of word vectors and each cache of weights."""
    for name in registry.datasets():
        yield _dataset(name, paths)
    for name, file in PUBLISHED.items():
        if (paths.data / file).is_file():
            yield Finding(f"vectors {name}", f"at {paths.data / file}")
        else:
            yield Finding(f"vectors {name}", "missing", f"czsl-bench data fetch {name}")
    yield from _weights()


def _dataset(name: str, paths: Paths) -> Finding:
    subject = f"dataset {name}"
    try:
        card = registry.dataset_card(registry.only(registry.datasets()[name], "dataset"))
    except UserError as error:
        return Finding(subject, "its card cannot be used", str(error))
    try:
        return Finding(
            subject, "generated at its first use" if card.generator else f"at {locations.locate(name, paths).path}"
        )
    except UserError as error:
        return Finding(subject, "missing", f"czsl-bench data fetch {name}" if card.archives else str(error))


def _weights() -> Iterator[Finding]:
    folder = Path(torch.hub.get_dir(), "checkpoints")
    names = sorted({file.name.partition("-")[0] for file in folder.glob("*.pth")})
    fix = None if "resnet18" in names else f"A run downloads resnet18. Without a network, copy it into {folder}."
    yield Finding("torchvision weights", list_names(names) or "none", fix)
    hub = Path(constants.HF_HUB_CACHE)
    repositories = sorted(path.name.removeprefix("models--").replace("--", "/") for path in hub.glob("models--*"))
    fix = None if repositories else f"A run downloads an hf: or timm: backbone. Without a network, copy it into {hub}."
    yield Finding("Hugging Face weights", list_names(repositories) or "none", fix)
