"""From embeddings to summaries, on a CPU's course and on a GPU's."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from czsl_bench import devices
from czsl_bench.api import Method, Needs
from czsl_bench.errors import UserError
from czsl_bench.evaluation.reduction import Reducer
from czsl_bench.model.module import Model
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.summarizing import summarize
from on_meta import Uploads
from support import PLUGIN, check_faults, invoke, train, write

SIDE = 60  # attributes, and objects
SPLIT = SimpleNamespace(seen=np.arange(0, SIDE**2, 3), decode=lambda codes: np.stack(np.divmod(codes, SIDE), axis=1))
UNSEEN = np.setdiff1d(np.arange(SIDE**2), SPLIT.seen)
LABELS = np.random.default_rng(0).integers(SIDE**2, size=600)
GPU = devices.Memory(10**10, 10**10)


class Whole(Method):
    """Its scores are whole numbers, so they tie often and no block's shape can round them."""

    def __init__(self):
        seen = torch.tensor(SPLIT.decode(SPLIT.seen))
        super().__init__(SimpleNamespace(seen=seen, image_tower=None, text_tower=None), None)
        self.register_buffer("words", torch.randint(-4, 5, (2, SIDE, 8), generator=torch.manual_seed(0)).float())
        self.shapes = []

    def embed_images(self, x):
        return x

    def embed_pairs(self, pairs):
        return self.words[0, pairs[:, 0]] + self.words[1, pairs[:, 1]]

    def score(self, images, pairs):
        self.shapes.append((len(images), len(pairs)))
        return images @ pairs.T

    def apply_option(self, scores, pairs, option):
        return scores + option * (pairs[:, 0] % 2)


def summaries(method, options=(None, 3.0)):
    images = Whole().embed_pairs(torch.tensor(SPLIT.decode(LABELS)))
    return [vars(summary) for summary in summarize(method, images, LABELS, SPLIT, UNSEEN, options)]


@pytest.fixture(scope="module")
def plain():
    return summaries(Whole())


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 5, 1000]), st.integers(1, 30))
def test_the_reducers_fixed_form_equals_its_shortcut_and_names_the_best_rival(seed, levels, width):
    generator = torch.manual_seed(seed)
    pairs = torch.cartesian_prod(torch.arange(6), torch.arange(7))[torch.randperm(42, generator=generator)]
    labels, scores = torch.randint(42, (20,), generator=generator), torch.randint(levels, (20, 42)).float()
    found = []
    for on_host in (True, False):
        reducer = Reducer(pairs[labels], labels < 15)
        reducer.on_host = on_host
        for columns in (*torch.arange(15).split(width), *torch.arange(15, 42).split(width)):
            reducer.add(slice(None), scores[:, columns], pairs[columns], bool(columns[0] < 15), labels - columns[0])
        found.append(vars(reducer.summary()))
    np.testing.assert_equal(*found)
    for image, label in enumerate(labels.tolist()):
        rivals = [(-float(scores[image, c]), pairs[c].tolist()) for c in range(15, 42) if c != label]
        assert found[0]["best_unseen_rival"][image].tolist() == min(rivals)[1]


def test_blocks_follow_the_devices_memory_and_shrink_if_they_do_not_fit(plain, monkeypatch):
    class Hungry(Whole):
        def score(self, images, pairs):
            if len(images) * len(pairs) > 600_000:
                raise torch.OutOfMemoryError
            return super().score(images, pairs)

    monkeypatch.setattr(devices, "memory", lambda _: GPU)
    for method, largest in ((Whole(), (512, 2048)), (Hungry(), (256, 2048))):
        np.testing.assert_equal(summaries(method), plain)
        assert max(method.shapes) == largest


@pytest.mark.parametrize(("gigabytes", "scale"), [(1, 1), (8.5, 2), (25, 3), (85, 6), (150, 6)])
def test_the_scale_goes_by_the_whole_memory(gigabytes, scale, monkeypatch):
    assert devices.scale(torch.device("cpu")) == 1
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, int(gigabytes * 1e9)))
    assert devices.scale(torch.device("cuda")) == scale


def test_scoring_reads_the_device_only_at_its_end_and_sends_nothing_for_a_block():
    uploads = []
    for images in (100, 600):  # one row of blocks, and two
        method, embedded = Whole().to("meta"), torch.empty(images, 8, device="meta")
        with Uploads() as mode, pytest.raises(RuntimeError, match="meta tensor") as read:  # as any read does
            summarize(method, embedded, LABELS[:images], SPLIT, UNSEEN, [None, 1.0])
        uploads.append(mode.count)
    assert len(method.shapes) == 6 and "require_finite" in [entry.name for entry in read.traceback]
    assert 0 < uploads[0] == uploads[1]


@pytest.mark.parametrize("memory", [None, GPU])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_score_in_an_early_block_is_refused(memory, value, monkeypatch):
    class Broken(Whole):
        def score(self, images, pairs):
            scores = super().score(images, pairs)
            scores[3, 5] = value if len(self.shapes) == 1 else 0
            return scores

    monkeypatch.setattr(devices, "memory", lambda _: memory)
    with pytest.raises(UserError, match="NaN or infinite"):
        summaries(Broken(), [None])


def test_the_lowest_finite_score_rules_a_pair_out():
    method = Whole()
    method.apply_option = lambda scores, pairs, _: scores.masked_fill(pairs[:, 0] > 0, torch.finfo().min)
    assert ((summaries(method, [1.0])[0]["true"] < -1e38) == (LABELS >= SIDE)).all()


class Vandal(Whole):
    """Spoils all that it was ever handed or returned, as soon as it has no more use for it."""

    def __init__(self):
        super().__init__()
        self.returned = []

    def spoil(self, result, *handed):
        for tensor in (*handed, *self.returned):
            tensor.zero_()
        self.returned = [result]
        return result

    def embed_images(self, x):
        return self.spoil(x.clone(), x)

    def embed_pairs(self, pairs):
        return self.spoil(super().embed_pairs(pairs), pairs)

    def score(self, images, pairs):
        return self.spoil(super().score(images, pairs), images, pairs)

    def apply_option(self, scores, pairs, option):
        return self.spoil(super().apply_option(scores, pairs, option), scores, pairs)

    def score_option(self, images, pairs, option):
        self.spoil(torch.zeros(()), images, pairs)


def test_no_edit_in_place_reaches_another_call(plain):
    np.testing.assert_equal(summaries(Vandal(), [3.0, None, 3.0]), [plain[1], *plain])
    np.testing.assert_equal(summaries(Vandal(), [3.0]), plain[1:])


class Rows:
    """A reader of the rows of a tensor, which notes how many of its batches are alive at once."""

    device = torch.device("cpu")

    def __init__(self, x):
        self.x, self.given, self.most_alive = x, [], 0

    def read(self, roles, slices):
        for places in slices:
            self.most_alive = max(self.most_alive, sum(given() is not None for given in self.given))
            self.given.append(weakref.ref(x := self.x[roles[0][0][places]]))
            yield [{"pooled": x}]


def embed(method, reader):
    return blockwise.embed_images(Model(method, Needs(), None), reader, torch.arange(len(reader.x)))


def test_embedding_keeps_each_result_and_no_input():
    reader = Rows(torch.rand(600, 8))
    assert torch.equal(embed(Vandal(), reader), reader.x) and reader.most_alive <= 2


def test_embedding_starts_again_in_smaller_batches_and_wants_a_row_for_each_image(monkeypatch):
    def hungry(x):
        if len(x.mul_(2)) > 100:
            raise torch.OutOfMemoryError
        return x

    method, reader = Whole(), Rows(torch.rand(300, 8))
    monkeypatch.setattr(devices, "memory", lambda _: GPU)
    method.embed_images = hungry
    assert torch.equal(embed(method, reader), 2 * reader.x)
    method.embed_images = lambda x: x[:1]
    with pytest.raises(NotImplementedError, match="a row for each"):
        embed(method, reader)


def test_embeddings_too_large_for_the_device_wait_on_the_host():
    like = torch.empty(2, 200_000, device="meta")
    assert blockwise._room_for(100, like).is_meta
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "memory", lambda _: devices.Memory(10**6, 10**10))
        assert blockwise._room_for(2, like).is_cpu
    blocks = blockwise.score_blocks(Whole().to("meta"), torch.rand(5, 8), torch.zeros(3, 2, dtype=torch.long))
    assert next(blocks).scores.is_meta


def test_a_plugin_that_edits_in_place_gets_the_figures_of_one_that_does_not(toy):
    tidy = PLUGIN + "\n    def score(self, images, pairs):\n        return (images * 4) @ (pairs + 1).T\n"
    careless = tidy.replace("images * 4", "images.mul_(4)").replace("pairs + 1", "pairs.add_(1)")
    careless = careless.replace(
        '        return {"ce"',
        '        for each in (batch.attr, batch.obj, batch.key):\n            each.zero_()\n        return {"ce"',
    )
    write("methods/tidy.py", tidy)
    write("methods/careless.py", careless)
    (_, first), (_, second) = train("tidy,careless", toy)
    for key in ("metrics", "val_curve", "stream"):
        assert first[key] == second[key]


PARTS = """
    def embed_images(self, x):
        return {"attrs": self.image(x) @ self.attrs.T, "objs": (self.image(x) @ self.objs.T,)}

    def embed_pairs(self, pairs):
        return pairs[:, 0], pairs[:, 1]

    def score(self, images, pairs):
        return images["attrs"][:, pairs[0]] + images["objs"][0][:, pairs[1]]

    def forward(self, batch):
        scores = self.image(batch.x) @ (self.attrs[self.seen[:, 0]] + self.objs[self.seen[:, 1]]).T
        return {"ce": F.cross_entropy(scores, batch.pair)}
"""


def test_embeddings_may_be_tuples_and_dicts(toy, monkeypatch):
    for name in ("EMBEDDED_AT_ONCE", "IMAGE_BLOCK", "PAIR_BLOCK"):
        monkeypatch.setattr(blockwise, name, 5)
    write("methods/whole.py", PLUGIN), write("methods/parts.py", PLUGIN + PARTS)
    train("whole,parts", toy)
    for name in ("whole", "parts"):
        invoke("export", name, "--output", f"{name}.npz")
    np.testing.assert_allclose(np.load("parts.npz")["scores"], np.load("whole.npz")["scores"], atol=1e-6)
    assert check_faults("parts") == {}
    write("methods/parts.py", PLUGIN + PARTS.replace("def score", "def unused"))
    assert "need a score(images, pairs)" in train("parts", toy)[0][1]["error"]
