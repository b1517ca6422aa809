"""Scores images against candidates block by block, so that memory does not grow with their product.

A method gets copies, and what it returns is copied if it is kept past the method's next call. So no edit in place can
reach another call.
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

# On a CPU. A GPU multiplies each by its `devices.scale`, and comes back to them if it runs out of memory.
EMBEDDED_AT_ONCE = 64
IMAGE_BLOCK = 256
PAIR_BLOCK = 1024
GROUP_BYTES = 500_000_000  # of the image embeddings that are held at once, unless one block needs more
_MOST_EMBEDDED_AT_ONCE = 256  # a whole backbone may run on them
_SHARE_OF_FREE_MEMORY = 0.25  # larger embeddings wait on the host
Embeddings = Any  # a tensor, or a tuple or dict of tensors, with a row for each image or pair


class Block(NamedTuple):
    rows: slice
    columns: slice
    pairs: Tensor
    scores: Tensor
    embeddings: tuple[Embeddings, Embeddings]  # of its images and its pairs


@torch.no_grad()
def start(model: Model) -> None:
    """Before images are embedded and scored."""
    model.eval().method.start_scoring()


class ImageGroup(NamedTuple):
    rows: slice  # its places among all the images
    embeddings: Embeddings
    pair_cache: PairCache | None  # for `score_blocks`, where there are several groups


def embed_images(model: Model, reader: InputReader, rows: Tensor, first_only: bool = False) -> Embeddings:
    """Embeds all these images. With `first_only`, it keeps just the first tensor of a tuple or dict.

    A whole split's embeddings may not fit in memory. To score one, use `embed_in_groups`.
    """
    return _embed(model, reader, rows, functools.partial(tree_map, functools.partial(_room_for, len(rows))), first_only)


def embed_in_groups(model: Model, reader: InputReader, rows: Tensor) -> Iterator[ImageGroup]:
    """Embeds as many images at a time as `group_size` allows. Each group overwrites the embeddings of the last."""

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
    """Returns a whole number of blocks, so that the groups change neither the blocks nor their rounding."""
    block = IMAGE_BLOCK * devices.scale(device)
    return block * max(GROUP_BYTES // max(block * bytes_per_image, 1), 1)


def bytes_per_row(embeddings: Embeddings) -> int:
    return sum(tensor[0].nbytes for tensor in tree_leaves(embeddings))


@torch.no_grad()
def _embed(
    model: Model,
    reader: InputReader,
    rows: Tensor,
    make_room: Callable[[Embeddings], Embeddings],
    first_only: bool = False,
) -> Embeddings:
    """Embeds images until the room is full. `make_room` gets the first batch's embeddings, to see their form."""

    def in_batches(size: int) -> Embeddings:
        slices = [slice(first, first + size) for first in range(0, len(rows), size)]
        centre, room = torch.zeros_like(rows), None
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
    tensors = tree_leaves(embedded)
    if not tensors or not all(isinstance(each, Tensor) and each.shape[:1] == (given,) for each in tensors):
        raise NotImplementedError(
            f"{hook} must return a tensor, or a tuple or dict of them, with a row for each of its {given}."
        )
    return embedded


def _rows(embeddings: Embeddings, rows: slice) -> Embeddings:
    return tree_map(lambda tensor: tensor[rows], embeddings)


def _count(embeddings: Embeddings) -> int:
    return len(tree_leaves(embeddings)[0])


def _room_for(count: int, like: Tensor) -> Tensor:
    """One tensor, as joining parts would take twice the memory. Maps keep their layout, and so their rounding."""
    channels_last = not like.is_contiguous() and like.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    memory = devices.memory(like.device)
    device = "cpu" if memory and count * like[0].nbytes > _SHARE_OF_FREE_MEMORY * memory.free else like.device
    return torch.empty((count, *like.shape[1:]), dtype=like.dtype, device=device, memory_format=layout)


@torch.no_grad()
def score_blocks(
    method: Method, images: Embeddings, candidates: Tensor, pair_cache: PairCache | None = None
) -> Iterator[Block]:
    """A block's scores are the method's own tensor, which holds only until the method is next called."""
    method.eval()
    device = method.seen.device
    given, candidates = candidates, candidates.to(device)
    scale, image_count = devices.scale(device), _count(images)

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
        some, pairs = tree_map(lambda tensor: tensor[rows].to(device), images), candidates[columns]
        scores = method.score(*(map(copies, (some, embedded)) if overrides(method, "score") else (some, embedded)))
        if scores.shape != (_count(some), len(pairs)):
            raise NotImplementedError(
                f"score gave {list(scores.shape)} for {_count(some)} images and {len(pairs)} pairs."
            )
        return Block(rows, columns, pairs, scores, (some, embedded))

    height, width, columns = IMAGE_BLOCK * scale, PAIR_BLOCK * scale, slice(0)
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
    return tensors.clone() if isinstance(tensors, Tensor) else tree_map_only(Tensor, Tensor.clone, tensors)


def overrides(method: Method, name: str) -> bool:
    """The base class's hooks do not modify their arguments, so callers skip the copy for them."""
    return getattr(getattr(method, name), "__func__", None) is not getattr(Method, name)


def option_scores(method: Method, block: Block, option: float) -> Tensor:
    plain = copies(block.scores)
    images, pairs = copies(block.embeddings) if overrides(method, "score_option") else block.embeddings
    scores = method.score_option(images, pairs, option)
    return method.apply_option(plain, copies(block.pairs), option) if scores is None else scores


@torch.no_grad()
def under_option(method: Method, block: Block, option: float | None) -> Tensor:
    """For a caller that reads the scores at once anyway."""
    scores = block.scores if option is None else option_scores(method, block, option)
    require_finite(all_finite(scores))
    return scores


def all_scores(method: Method, images: Embeddings, pairs: Tensor, option: float | None) -> Tensor:
    """[B, P], for so few that they may be held at once."""
    scores = None
    for block in score_blocks(method, images, pairs):
        own = under_option(method, block, option)
        scores = own.new_empty(_count(images), len(pairs)) if scores is None else scores
        scores[block.rows, block.columns] = own
    assert scores is not None
    return scores


def all_finite(scores: Tensor) -> Tensor:
    return scores.amin().isfinite() & scores.amax().isfinite()


def require_finite(finite: Tensor) -> None:
    if not finite:
        raise UserError(
            "The method gave a score that is NaN or infinite. Lower train.lr if training diverged; "
            "to rule a pair out, give it a low finite score."
        )
