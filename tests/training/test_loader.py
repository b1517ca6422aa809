"""From banks and image files to batches."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

from czsl_bench import devices
from czsl_bench.errors import UserError
from czsl_bench.experiments.readers import open_reader
from czsl_bench.features import stores, streaming, viewing
from czsl_bench.features.backbones import load_backbone
from czsl_bench.layers import image_id
from czsl_bench.training.loader import TrainLoader
from czsl_bench.training.sampler import Sampler
from on_meta import Uploads
from support import NOISE, PLUGIN, banked, train, wait_for, write

CPU = torch.device("cpu")
DEVICE = torch.device("cuda:0") if torch.cuda.device_count() else CPU
GPU = devices.Memory(10**10, 10**10)
SLICES = [slice(start, start + 8) for start in range(0, 45, 8)]
FEATURES = ("pooled", "maps", "tokens", "stage1", "stage3", "pooled_2", "stage2_2", "id")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as executor:
        yield executor


def plugin(name, inputs, x='x["pooled"]'):
    needs = f"class Sum(Method):\n    needs = Needs(inputs={inputs}, partners=True)\n\n"
    source = PLUGIN.replace("import Method", "import Method, Needs").replace("class Sum(Method):\n", needs)
    write(f"methods/{name}.py", source.replace("self.image(x)", f"self.image({x})"))
    return name


def loader_of(experiment, pool, device=CPU, gpu_share=1.0):
    loader = TrainLoader(experiment, open_reader(experiment, "train", device, pool, gpu_share), device)
    return loader, Sampler(loader.pairs, experiment.settings.protocol.views, 0, experiment.model_spec.needs).epoch(0)


def epoch(loader, plan):
    return [batch for batch, _ in loader.batches(plan, SLICES)]


def assert_same(first, second):
    torch.testing.assert_close(tree_leaves(first), tree_leaves(second), rtol=0, atol=0, check_device=False)


def test_the_bank_gives_each_named_input_of_the_very_views_that_a_pixel_method_sees(toy, pool):
    settings = {"protocol.views": 3}
    experiment, _ = banked(plugin("rich", FEATURES), toy, settings)
    loader, plan = loader_of(experiment, pool)
    pixel_batches = epoch(*loader_of(banked(plugin("raw", ("pixels", "pixels_2")), toy, settings)[0], pool))
    backbone, paths = load_backbone("tiny"), experiment.dataset.images("train").paths
    assert all((role.views != role.second_views).all() and role.second_views.max() == 2 for role in plan.roles)
    for places, batch, raw in zip(SLICES, epoch(loader, plan), pixel_batches, strict=True):
        roles = ((batch, raw), (batch.same_attr, raw.same_attr), (batch.same_obj, raw.same_obj))
        for samples, (ours, theirs) in zip(plan.roles, roles, strict=True):
            assert ours.x["id"].tolist() == [image_id(paths[image]) for image in samples.images[places]]
            assert torch.equal(torch.stack([ours.attr, ours.obj], dim=1), loader.pairs[samples.images[places]])
            for name in FEATURES[:-1]:
                kind, second, _ = name.partition("_2")
                expected = backbone(theirs.x["pixels" + second], [kind])[kind]
                torch.testing.assert_close(ours.x[name], expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("views", [2, "fresh"])
def test_whatever_its_inputs_a_method_has_the_same_stream(toy, views):
    raw = plugin("raw", ("pixels", "pixels_2"), 'x["pixels_2"].flatten(1)[:, :64] / 255')
    settings = {"protocol.views": views, "train.epochs": 1}
    records = [record for _, record in train(f"compcos,{plugin('rich', FEATURES)},{raw}", toy, settings)]
    assert [record.get("error") for record in records] == [None] * 3
    assert len({record["stream"] for record in records}) == 1


@pytest.mark.parametrize("inputs", [("pooled", "pooled_2"), ("pixels", "pixels_2")])
def test_in_val_the_second_view_is_a_copy_of_the_first(toy, pool, inputs):
    rows = torch.arange(5)
    reader = open_reader(banked(plugin("two", inputs), toy, {})[0], "val", CPU, pool)
    (([first, second],),) = (
        [each.values() for each in read] for read in reader.read([(rows, 0 * rows, 0 * rows)], SLICES[:1])
    )
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize(("memory", "views"), [(None, 2), (GPU, 2), (None, "fresh")])
def test_editing_a_batch_changes_nothing_else(toy, pool, memory, views, monkeypatch):
    experiment, _ = banked(plugin("rich", FEATURES), toy, {"protocol.views": views})
    monkeypatch.setattr(devices, "memory", lambda _: memory)
    loader, plan = loader_of(experiment, pool)
    before = [tensor.clone() for tensor in tree_leaves((plan, epoch(loader, plan)))]
    tensors = tree_leaves(epoch(loader, plan))
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
    for tensor in tensors:
        tensor.zero_()
    assert_same(before, (plan, epoch(loader, plan)))


def test_an_image_that_changes_during_training_is_refused(own_toy, pool):
    experiment, _ = banked("compcos", own_toy, {"protocol.views": "fresh"})
    NOISE.save(experiment.dataset.images("train").paths[7])
    with pytest.raises(UserError, match="has changed since the dataset was read"):
        epoch(*loader_of(experiment, pool))


class AtOnce:
    """An executor that shows how far ahead work is given to it."""

    def __init__(self, pool):
        self.pool = pool

    def submit(self, *call):
        future = self.pool.submit(*call)
        future.result()
        return future


@pytest.mark.parametrize(("batches_in_budget", "decoded"), [(0.5, 2), (3, 4), (1000, 6)])
def test_decoding_keeps_ahead_within_a_budget(toy, pool, batches_in_budget, decoded, monkeypatch):
    experiment, _ = banked("compcos", toy, {"protocol.views": "fresh"})
    read, read_image = [], viewing.read_image
    monkeypatch.setattr(viewing, "read_image", lambda path, key: read.append(path) or read_image(path, key))
    monkeypatch.setattr(streaming, "_BYTES_AHEAD", int(batches_in_budget * 8 * 32 * 32 * 3))
    loader, plan = loader_of(experiment, AtOnce(pool))
    next(loader.batches(plan, SLICES))
    assert len(read) == min(8 * decoded, 45)


def test_work_for_batches_that_nobody_wants_is_not_done():
    done = []

    def work(number):
        done.append(number)
        if number == 1:
            wait_for(lambda: "closed" in done)

    with ThreadPoolExecutor(1) as pool:
        batches = streaming.stream((streaming.Staged([], [functools.partial(work, n)]) for n in range(9)), pool, CPU)
        next(batches)
        batches.close()
        done.append("closed")
    assert set(done) <= {0, 1, "closed"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("memory", "held"), [(GPU, True), (GPU._replace(free=1000), False), (GPU._replace(total=1000), False)]
)
def test_a_gpu_streams_the_bank_once_and_then_holds_it_if_it_fits(toy, pool, memory, held, monkeypatch):
    experiment, _ = banked(plugin("rich", FEATURES), toy, {})
    expected = epoch(*loader_of(experiment, pool))
    monkeypatch.setattr(devices, "memory", lambda _: memory)
    monkeypatch.setattr(stores, "_BYTES_IN_A_COPY", 5000)
    loader, plan = loader_of(experiment, pool, DEVICE)
    for on_device in (False, held, held):
        assert_same(epoch(loader, plan), expected)
        assert bool(loader.reader.store.on_device) == on_device


def test_an_epoch_goes_to_the_device_once(toy, pool):
    loader, plan = loader_of(banked(plugin("rich", FEATURES), toy, {})[0], pool, torch.device("meta"))
    epoch(loader, plan)
    batches = loader.batches(plan, SLICES)
    with Uploads() as first:
        next(batches)
    with Uploads() as rest:
        later = list(batches)
    assert first.count and not rest.count
    assert all(tensor.is_meta for batch, _ in later for tensor in tree_leaves(batch))
    assert all(samples.images.is_cpu for _, samples in later)


@pytest.mark.parametrize(("share", "held"), [(0.5, True), (0.25, False)])
def test_a_trial_holds_a_bank_that_fits_its_share_of_a_gpu(toy, pool, share, held, monkeypatch):
    experiment, _ = banked("compcos", toy, {})
    monkeypatch.setattr(devices, "memory", lambda _: GPU._replace(total=9 * experiment.banks["train"].size("pooled")))
    loader, plan = loader_of(experiment, pool, gpu_share=share)
    assert_same(epoch(loader, plan), epoch(loader, plan))
    assert bool(loader.reader.store.on_device) == held
