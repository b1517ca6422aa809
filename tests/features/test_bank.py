"""The feature bank."""

import gc
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from czsl_bench import devices
from czsl_bench.data.images import read_image
from czsl_bench.errors import UserError
from czsl_bench.features import bank_reader, crops
from czsl_bench.features.backbones import load_backbone
from czsl_bench.features.bank import Bank, build_lock, remove_banks
from czsl_bench.features.extractor import Extractor
from czsl_bench.sweeps.banking import fill_banks
from support import NOISE, TWO_VIEWS, invoke, plan, train


def fill(method, toy, settings=None, show=lambda *_: None):
    planned = plan(method, toy, settings)
    fill_banks(planned.workspace, [planned.experiments[0].experiment], show)
    return planned.experiments[0].experiment


def test_the_bank_holds_the_backbones_features_of_each_view(toy):
    experiment = fill("oadis", toy)
    images, backbone = experiment.dataset.images("train"), load_backbone("tiny")
    chance = crops.crop_draws(crops.view_keys(torch.tensor(images.keys), 2))[20, 1]
    expected = backbone(torch.tensor(crops.training_view(read_image(images.paths[20]), 32, chance))[None])
    for kind, features in expected.items():
        np.testing.assert_allclose(
            experiment.banks["train"].open(kind).take(np.array([41])), features, rtol=2e-3, atol=1e-4
        )


def test_pooled_methods_need_no_maps_and_cache_removes_banks(toy):
    fill("compcos", toy)
    assert {path.name for path in Path("cache").rglob("*.f16")} == {"pooled.f16"}
    assert "toy train" in invoke("cache").stdout
    gc.collect()
    invoke("cache", "--remove", "all")
    assert not list(Path("cache").rglob("*.f16"))


def test_an_interrupted_or_damaged_bank_is_completed(toy, caplog):
    whole = (fill("oadis", toy, {"paths.cache": "whole"}).banks["train"].folder / "maps.f16").read_bytes()

    def interrupt(title, done, total):
        if "train" in title and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fill("oadis", toy, show=interrupt)
    totals = set()
    path = fill("oadis", toy, show=lambda title, done, total: totals.add(total)).banks["train"].folder / "maps.f16"
    assert path.read_bytes() == whole and 0 < totals.pop() < 90 and "is damaged" not in caplog.text
    path.write_bytes(whole[:50] + b"??" + whole[52:-10])
    fill("oadis", toy)
    assert path.read_bytes() == whole and "damaged in 2 chunks" in caplog.text


def test_a_finished_bank_is_neither_read_nor_locked_ahead_of_training(toy, monkeypatch):
    bank = fill("oadis", toy).banks["train"]
    monkeypatch.setattr(Bank, "missing", lambda *_: pytest.fail("the bank was read"))
    planned = plan("oadis", toy)
    with build_lock(bank.folder, "another task of the array"), ThreadPoolExecutor(1) as pool:
        for apart in (False, True):  # `run` uses True when there is a GPU
            experiments = [planned.experiments[0].experiment]
            pool.submit(fill_banks, planned.workspace, experiments, lambda *_: None, in_child=apart).result(30)


def test_a_bank_from_an_earlier_release_is_checked_once_and_not_built_again(toy):
    bank = fill("oadis", toy).banks["train"]
    whole = files_of(bank.folder)
    for path in [*bank.folder.glob("*.stamp"), *bank.folder.glob("*.crc")]:
        path.unlink()
    fill("oadis", toy, show=lambda *_: pytest.fail("it was built again"))
    assert bank.is_finished("maps") and files_of(bank.folder) == whole


def rot(path, offset):
    """Flips a bit as a failing disk does, so that the file's size and time stay the same."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("split", ["train", "test"])
def test_silent_damage_is_never_used_and_the_same_command_repairs_it(toy, split):
    settings = {"protocol.views": 1}
    ((_, clean),) = train("compcos", toy, settings | {"paths.runs": "clean"})
    rot(fill("compcos", toy, settings).banks[split].folder / "pooled.f16", 1000)
    ((_, failure),) = train("compcos", toy, settings)
    assert "pooled.f16 is damaged" in failure["error"] and "Traceback" not in failure["error"]
    ((_, repaired),) = train("compcos", toy, settings)
    assert repaired["metrics"] == clean["metrics"] and repaired["val_curve"] == clean["val_curve"]


@pytest.mark.parametrize("mapped", [True, False])
def test_a_reader_takes_and_checks_only_the_rows_that_are_asked_for(mapped, monkeypatch):
    features = np.random.default_rng(0).normal(size=(40, 3, 5)).astype(np.float16)
    bank = Bank(Path("bank"), 20, 2, {"maps": (3, 5)})
    bank.folder.mkdir()
    for chunk in bank.chunks:
        bank.write("maps", chunk, features[16 * chunk : 16 * chunk + 16])
    rot(bank.folder / "maps.f16", 7 * 30)
    sizes, read_at = [], bank_reader.read_at
    monkeypatch.setattr(bank_reader, "_MOST_BYTES_MAPPED", 10**9 if mapped else 0)
    monkeypatch.setattr(bank_reader, "read_at", lambda *where: sizes.append(len(where[2])) or read_at(*where))
    reader, rows = bank.open("maps"), np.array([39, 4, 5, 6, 6, 0])
    np.testing.assert_equal(reader.take(rows), features[rows])
    assert sizes == ([] if mapped else [30, 90, 30, 30])
    for _ in range(2):
        with pytest.raises(UserError, match="is damaged"):
            reader.take(np.array([6, 7]))
    os.truncate(bank.folder / "maps.f16", 100)
    with pytest.raises(UserError, match="is damaged"):
        bank.open("maps")


def test_a_bank_that_will_not_fit_is_not_started(toy, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(UserError, match="Lower protocol"):
        fill("oadis", toy)
    assert not list(Path("cache").rglob("*.f16"))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".stamp"}  # it holds times


def test_an_image_that_changes_after_planning_never_reaches_the_bank(own_toy):
    whole = files_of(fill("compcos", own_toy, {"paths.cache": "whole"}).banks["train"].folder)
    planned = plan("compcos", own_toy)
    experiment = planned.experiments[0].experiment
    path = experiment.dataset.images("train").paths[20]
    content = path.read_bytes()
    NOISE.save(path)
    with pytest.raises(UserError, match=f"{path.name} has changed"):
        fill_banks(planned.workspace, [experiment], lambda *_: None)
    path.write_bytes(content)
    assert files_of(fill("compcos", own_toy).banks["train"].folder) == whole


def test_a_bank_is_kept_from_planning_until_its_last_user_is_gone(toy):
    def folders():
        return {path for path in Path("cache").absolute().glob("*/banks/*") if path.is_dir()}

    def remove():
        gc.collect()
        remove_banks(folders())

    built = fill("compcos", toy, {"protocol.image_size": 16})
    with pytest.raises(UserError, match="Kept 3 banks"):
        remove()
    del built
    fill("compcos", toy)
    experiment = plan("compcos", toy).experiments[0].experiment  # it has opened nothing
    with pytest.raises(UserError, match="Kept 3 banks that another command is building or using"):
        remove()
    assert folders() == {bank.folder for bank in experiment.banks.values()}
    in_a_worker = pickle.loads(pickle.dumps(experiment.banks["val"]))
    in_a_worker.open("pooled")
    del experiment
    with pytest.raises(UserError, match="Kept 1 bank "):
        remove()
    del in_a_worker
    remove()
    assert not folders()


@pytest.mark.parametrize("caches", ["aaa", "aab", "abc"])
def test_ranks_build_each_chunk_once_for_each_cache(toy, caches, monkeypatch):
    experiment = fill("oadis", toy)
    images, extractor = experiment.dataset.images("train"), Extractor("tiny", 32)
    barrier, given, written, write = threading.Barrier(3, timeout=100), [None] * 3, [], Bank.write

    def note(bank, kind, chunk, features):
        written.append((bank.folder.parts[0], kind, chunk))
        write(bank, kind, chunk, features)

    def rank(index):
        def gather(item):
            given[index] = item
            barrier.wait()
            items = list(given)
            barrier.wait()
            return items

        bank = extractor.bank(Path(caches[index]), images, TWO_VIEWS)
        extractor.fill_together(bank, images, TWO_VIEWS, ["maps"], lambda *_: None, index, gather, torch.device("cpu"))
        return files_of(bank.folder)

    monkeypatch.setattr(Bank, "write", note)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rank, range(3))) == [files_of(experiment.banks["train"].folder)] * 3
    assert sorted(written) == [
        (cache, kind, chunk) for cache in sorted(set(caches)) for kind in ("maps", "pooled") for chunk in range(6)
    ]
    assert not list(Path().rglob(".rank-*"))


def test_a_gpu_builds_in_large_passes_and_halves_those_that_do_not_fit(toy, monkeypatch):
    experiment, passes = fill("oadis", toy), []
    images, extractor = experiment.dataset.images("train"), Extractor("tiny", 32)

    def limit(_, arguments):
        passes.append(len(arguments[0]))
        if passes[-1] > 40:
            raise torch.OutOfMemoryError

    extractor.backbone.register_forward_pre_hook(limit)
    monkeypatch.setattr(devices, "memory", lambda _: devices.Memory(10**10, 10**10))
    bank = extractor.bank(Path("large"), images, TWO_VIEWS)
    extractor.fill(bank, images, TWO_VIEWS, ["maps"], lambda *_: None)
    assert sorted(passes) == [26, 32, 32, 64] and not bank.missing("maps", bank.chunks)
    for kind in ("pooled", "maps"):
        ours, plain = (each.open(kind).take(np.arange(90)) for each in (bank, experiment.banks["train"]))
        np.testing.assert_allclose(ours, plain, rtol=2e-3, atol=1e-4)
