"""Scores images against candidate pairs in blocks, so that the whole score matrix is never in memory.

A method gets copies of its arguments. Its results are copied too if they are kept past its next call. A method that
modifies a tensor in place therefore cannot affect another call.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from czsl_bench import devices
from czsl_bench.api import Method
from czsl_bench.errors import UserError
from czsl_bench.features.stores import InputReader
from czsl_bench.model.module import Model
from czsl_bench.runtime import heartbeat
from czsl_bench.scoring.pair_cache import PairCache

# These sizes are for a CPU. A GPU multiplies them by `devices.scale`, and falls back to them if it runs out of memory.
EMBEDDED_AT_ONCE = 64
IMAGE_BLOCK = 256
PAIR_BLOCK = 1024
GROUP_BYTES = 500_000_000  # the memory for the image embeddings that are held at once, unless one block needs more
_MOST_EMBEDDED_AT_ONCE = 256  # kept small, because embedding may run a whole backbone
_SHARE_OF_FREE_MEMORY = 0.25  # embeddings that need more than this are kept in CPU memory
Embeddings = Any  # a tensor, or a tuple or dict of tensors, with a row for each image or pair


class Block(NamedTuple):
    """The scores of some images (the rows) for some candidate pairs (the columns)."""

    rows: slice
    columns: slice
    pairs: Tensor
    scores: Tensor
    embeddings: tuple[Embeddings, Embeddings]  # of its images and its pairs


@torch.no_grad()
def start(model: Model) -> None:
    """Puts the model into eval mode and calls its `start_scoring`. Call this before images are embedded."""
    model.eval().method.start_scoring()


class ImageGroup(NamedTuple):
    """The embeddings of as many images as are held in memory at once."""

    rows: slice  # the group's positions among all the images
    embeddings: Embeddings
    pair_cache: PairCache | None  # pass this to `score_blocks`; it is None if there is only one group


def embed_images(model: Model, reader: InputReader, rows: Tensor, first_only: bool = False) -> Embeddings:
    """Embeds all these images. With `first_only`, it keeps just the first tensor of a tuple or dict.

    A whole split's embeddings may not fit in memory. To score one, use `embed_in_groups`.
    """
    return _embed(model, reader, rows, functools.partial(tree_map, functools.partial(_room_for, len(rows))), first_only)


def embed_in_groups(model: Model, reader: InputReader, rows: Tensor) -> Iterator[ImageGroup]:
    """Yields the embeddings of `group_size` images at a time. Each group overwrites the tensors of the previous one."""

    def room_for_a_group(embedded: Embeddings) -> Embeddings:
        size = min(group_size(bytes_per_row(embedded), reader.device), len(rows))
        return tree_map(functools.partial(_room_for, size), embedded)

    room = _embed(model, reader, rows, room_for_a_group)
    size = _count(room)
    pair_cache = PairCache() if size < len(rows) else None
    yield ImageGroup(slice(0, size), room, pair_cache)
    for first in range(size, len(rows), size):
        places = slice(first, min(first + size, len(rows)))
        _embed(model, reader, rows[places], lambda _: room)
        yield ImageGroup(places, _rows(room, slice(places.stop - first)), pair_cache)


def group_size(bytes_per_image: int, device: torch.device) -> int:
    """Returns the number of images in a group.

    It is a multiple of the block size, so that grouping changes neither the blocks nor their rounding.
    """
    block = IMAGE_BLOCK * devices.scale(device)
    return block * max(GROUP_BYTES // max(block * bytes_per_image, 1), 1)


def bytes_per_row(embeddings: Embeddings) -> int:
    """Returns the size of one image's or one pair's embeddings."""
    return sum(tensor[0].nbytes for tensor in tree_leaves(embeddings))


@torch.no_grad()
def _embed(
    model: Model,
    reader: InputReader,
    rows: Tensor,
    make_room: Callable[[Embeddings], Embeddings],
    first_only: bool = False,
) -> Embeddings:
    """Embeds images until the output buffer is full.

    `make_room` returns that buffer. It gets the embeddings of the first batch, from which it takes the shapes.
    """

    def in_batches(size: int) -> Embeddings:
        slices = [slice(first, first + size) for first in range(0, len(rows), size)]
        centre = torch.zeros_like(rows)
        room = None
        for places, (inputs,) in zip(slices, reader.read([(rows, centre, centre)], slices), strict=True):
            embedded = checked(model.method.embed_images(model.features(inputs)), "embed_images", len(rows[places]))
            embedded = tree_leaves(embedded)[0] if first_only else embedded
            if room is None:
                room = make_room(embedded)
            filled = min(places.stop, len(rows), _count(room))
            target = _rows(room, slice(places.start, filled))
            tree_map(Tensor.copy_, target, _rows(embedded, slice(filled - places.start)))
            heartbeat.beat()
            if filled == _count(room):
                break
        return room

    size = min(EMBEDDED_AT_ONCE * devices.scale(reader.device), _MOST_EMBEDDED_AT_ONCE)
    return devices.within_memory(in_batches, size, EMBEDDED_AT_ONCE)[0]


def checked(embedded: Embeddings, hook: str, given: int) -> Embeddings:
    """Returns the result of an embedding hook, or raises an error unless each tensor in it has `given` rows."""
    tensors = tree_leaves(embedded)
    if not tensors or not all(isinstance(each, Tensor) and each.shape[:1] == (given,) for each in tensors):
        raise NotImplementedError(
            f"{hook} must return a tensor, or a tuple or dict of them, with a row for each of its {given} inputs."
        )
    return embedded


def _rows(embeddings: Embeddings, rows: slice) -> Embeddings:
    return tree_map(lambda tensor: tensor[rows], embeddings)


def _count(embeddings: Embeddings) -> int:
    return len(tree_leaves(embeddings)[0])


def _room_for(count: int, like: Tensor) -> Tensor:
    """Allocates one buffer for `count` embeddings, because concatenating batches would take twice the memory.

    Feature maps keep their memory layout, so that later operations round in the same way.
    """
    channels_last = not like.is_contiguous() and like.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    memory = devices.memory(like.device)
    device = "cpu" if memory and count * like[0].nbytes > _SHARE_OF_FREE_MEMORY * memory.free else like.device
    return torch.empty((count, *like.shape[1:]), dtype=like.dtype, device=device, memory_format=layout)


@torch.no_grad()
def score_blocks(
    method: Method, images: Embeddings, candidates: Tensor, pair_cache: PairCache | None = None
) -> Iterator[Block]:
    """Yields the scores of all images for all candidates, one block at a time.

    A block's scores are the method's own tensor, which is valid only until the next call of the method.
    """
    method.eval()
    device = method.seen.device
    given = candidates  # the cache's keys are read from this tensor, which need not be on the device
    candidates = candidates.to(device)
    scale = devices.scale(device)
    image_count = _count(images)

    def embed_anew(columns: slice) -> Embeddings:
        pairs = copies(candidates[columns])
        return copies(checked(method.embed_pairs(pairs), "embed_pairs", len(pairs)))

    def embed(start: int, width: int) -> tuple[slice, Embeddings]:
        columns = slice(start, min(start + width, len(candidates)))
        if pair_cache is None:
            return columns, embed_anew(columns)
        return columns, pair_cache.embeddings(given[columns].cpu(), functools.partial(embed_anew, columns), device)

    def score(start: int, columns: slice, embedded: Embeddings, height: int) -> Block:
        rows = slice(start, min(start + height, image_count))
        block_images = tree_map(lambda tensor: tensor[rows].to(device), images)
        pairs = candidates[columns]
        if overrides(method, "score"):
            scores = method.score(copies(block_images), copies(embedded))
        else:
            scores = method.score(block_images, embedded)
        if scores.shape != (_count(block_images), len(pairs)):
            raise NotImplementedError(
                f"score gave {list(scores.shape)} for {_count(block_images)} images and {len(pairs)} pairs. "
                "It must return one score for each image and pair."
            )
        return Block(rows, columns, pairs, scores, (block_images, embedded))

    height = IMAGE_BLOCK * scale
    width = PAIR_BLOCK * scale
    columns = slice(0)
    while columns.stop < len(candidates):
        (columns, embedded), width = devices.within_memory(functools.partial(embed, columns.stop), width, PAIR_BLOCK)
        done = 0
        while done < image_count:
            block, height = devices.within_memory(
                functools.partial(score, done, columns, embedded), height, max(IMAGE_BLOCK // scale, 1)
            )
            done = block.rows.stop
            heartbeat.beat()
            yield block


def copies(tensors: Any) -> Any:
    """Returns a clone of a tensor, or of each tensor in a tuple or dict."""
    return tensors.clone() if isinstance(tensors, Tensor) else tree_map_only(Tensor, Tensor.clone, tensors)


def overrides(method: Method, name: str) -> bool:
    """Returns whether the method overrides a hook.

    The base class's hooks do not modify their arguments, so callers skip the copy for them.
    """
    return getattr(getattr(method, name), "__func__", None) is not getattr(Method, name)


def option_scores(method: Method, block: Block, option: float) -> Tensor:
    """Returns a block's scores under a test-time option, from `score_option` or else from `apply_option`."""
    plain = copies(block.scores)
    images, pairs = copies(block.embeddings) if overrides(method, "score_option") else block.embeddings
    scores = method.score_option(images, pairs, option)
    return method.apply_option(plain, copies(block.pairs), option) if scores is None else scores


@torch.no_grad()
def under_option(method: Method, block: Block, option: float | None) -> Tensor:
    """Returns a block's scores under an option, and checks that they are finite. The check waits for the device."""
    scores = block.scores if option is None else option_scores(method, block, option)
    require_finite(all_finite(scores))
    return scores


def all_scores(method: Method, images: Embeddings, pairs: Tensor, option: float | None) -> Tensor:
    """Returns the whole [B, P] score matrix. Use it only for few images or few pairs."""
    scores = None
    for block in score_blocks(method, images, pairs):
        own = under_option(method, block, option)
        scores = own.new_empty(_count(images), len(pairs)) if scores is None else scores
        scores[block.rows, block.columns] = own
    assert scores is not None
    return scores


def all_finite(scores: Tensor) -> Tensor:
    """Returns a boolean tensor that says whether all scores are finite, without waiting for the device."""
    return scores.amin().isfinite() & scores.amax().isfinite()


def require_finite(finite: Tensor) -> None:
    """Raises a UserError if the result of `all_finite` is false."""
    if not finite:
        raise UserError(
            "The method gave a score that is NaN or infinite. Lower train.lr if training diverged; "
            "to rule a pair out, give it a low finite score."
        )
