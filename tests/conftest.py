import gc
import logging
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from czsl_bench import system
from support import ROOT, draw_toy

# The tests in these files and folders get the marker `portable`.
PORTABLE = [
    ROOT / "tests" / name
    for name in (
        "config",
        "evaluation/test_metrics.py",
        "features/test_crops.py",
        "portable",
        "reporting/test_tables.py",
        "training/test_resuming.py",
    )
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_configure(config):
    """After a backward pass on a machine with a GPU, a process can no longer fork one that trains."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = system.NO_GPUS


def is_portable(path):
    return any(path.is_relative_to(place) for place in PORTABLE)


def pytest_ignore_collect(collection_path):
    """Off Linux, some of the other files cannot even be imported."""
    if not system.IS_LINUX and collection_path.suffix == ".py" and not is_portable(collection_path):
        return True
    return None


def pytest_itemcollected(item):
    if is_portable(item.path):
        item.add_marker("portable")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that on two workers neither ends the run alone."""
    items.sort(key=lambda item: item.path.name not in ("test_commands.py", "test_simulated.py"))


def pytest_runtest_setup():
    """Each seed that loads towers collects garbage, and would walk all that torch and transformers have imported."""
    gc.collect()
    gc.freeze()


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of test ids: an archive holds the time, and xdist stops if its workers' ids differ."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    logger = logging.getLogger("czsl_bench")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return draw_toy(tmp_path_factory.mktemp("data") / "toy")


@pytest.fixture
def own_toy(toy, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(toy.parent, tmp_path / "toy") / "labels.csv"


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """The setting for a tiny CLIP."""
    pytest.importorskip("transformers")
    from tiny_models import tiny_clip

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("clip")
    tiny_clip(folder).save_pretrained(folder)
    return {"protocol.backbone": f"hf:{folder}"}
