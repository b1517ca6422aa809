"""Prompts, the frozen text encoder, and the towers that a method may own."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)
_TEXTS_AT_ONCE = 64
# adapt(block, sublayer, h, y) is added to a tower's stream h, beside the output y = sublayer(LayerNorm(h)).
# Sublayer 0 is attention and 1 is the MLP.
Adapt = Callable[[int, int, Tensor, Tensor], Tensor]


class Prompts(NamedTuple):
    """P prompts, each the prefix and then one name from each part. Text towers do what they share only once."""

    prefix: Tensor  # [tokens, width]
    parts: Sequence[tuple[Tensor, Tensor]]  # each is names [N, L, width], and how many of the L count [N]
    rows: Tensor  # [P, parts], each prompt's names
    chunk: int | None = None  # prompts encoded together; by default this follows the device's memory
    kept: int | None = None  # prompts whose activations wait for the backward pass, likewise; the rest are recomputed

    def slots(self) -> int:
        """The most tokens that a prompt can have."""
        return len(self.prefix) + sum(names.shape[1] for names, _ in self.parts)

    def padded(self) -> tuple[Tensor, Tensor]:
        """[P, slots, width] with each name padded in its place, and [P, slots] for the slots that count."""
        vectors = [self.prefix.expand(len(self.rows), -1, -1)]
        counted = [self.rows.new_ones((len(self.rows), len(self.prefix)), dtype=torch.bool)]
        for (names, lengths), rows in zip(self.parts, self.rows.unbind(1), strict=True):
            vectors.append(names.index_select(0, rows))
            counted.append(torch.arange(names.shape[1], device=rows.device) < lengths[rows, None])
        return torch.cat(vectors, dim=1), torch.cat(counted, dim=1)

    def packed(self) -> tuple[Tensor, Tensor]:
        """The arguments of TextEncoder.encode."""
        vectors, counted = self.padded()
        order = (~counted).byte().argsort(dim=1, stable=True)
        return vectors.take_along_dim(order[..., None], dim=1), counted.sum(1)


class TextEncoder(Protocol):
    """The frozen text side of the backbone. It is not a module, so it stays out of a method's checkpoints."""

    logit_scale: float
    longest: int  # the most tokens that a text can have

    def token_vectors(self, text: str, opening: bool = False) -> Tensor:
        """[tokens, width]: the input embeddings of some text, without start, end or padding tokens.

        Give `opening` for the text that starts a prompt: SigLIP 2 has other tokens for a word with no space before it.
        """

    def encode(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        """[P, L, width], of which the first `lengths` of each row count, to [P, feature_dim]. Gradients pass."""

    def encode_prompts(self, prompts: Prompts) -> Tensor:
        """[P, feature_dim]: as `encode`, in chunks, and without repeating what the prompts share."""
        return self.encode(*prompts.packed())

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """[texts, feature_dim] for plain sentences. Longer ones than it takes are cut, and a warning says how many."""
        if isinstance(texts, str):
            raise TypeError("encode_texts takes a list of texts.")
        encoded, cut = [], 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            whole = [self.token_vectors(text, opening=True) for text in texts[start : start + _TEXTS_AT_ONCE]]
            cut += sum(len(tokens) > self.longest for tokens in whole)
            kept = [tokens[: self.longest] for tokens in whole]
            lengths = torch.tensor([len(tokens) for tokens in kept])
            encoded.append(self.encode(nn.utils.rnn.pad_sequence(kept, batch_first=True), lengths))
        if cut:
            log.warning(f"encode_texts cut {cut} of {len(texts)} texts to their first {self.longest} tokens.")
        return torch.cat(encoded)


class _Tower(nn.Module):
    """A method's own copy of one side of the backbone. docs/adapt-the-backbone.md is the guide.

    It comes frozen: add modules to it in place, or unfreeze parameters, in the method's `__init__`. Its own layers stay
    in eval mode, and checkpoints hold only what was added or unfrozen.
    """

    network: Any  # the library's own module
    # CLIP and SigLIP alone have the rest.
    projection: Any  # the module that leads into the joint space; SigLIP's image side has an identity
    width: int
    depth: int  # in blocks
    activation: Callable[[Tensor], Tensor]

    def pool(self, states: Tensor) -> Tensor:
        """The last block's [B, N, width] states to [B, feature_dim]: the last LayerNorm and the tower's read-out."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)


_ONLY_TRANSFORMERS = "Only CLIP and SigLIP can be run block by block. Ask for text, and other backbones are refused."


class ImageTower(_Tower):
    class_tokens: int  # 1 for CLIP, 0 for SigLIP
    checkpointing: bool  # train.gradient_checkpointing, for a method with large layers of its own
    first_block = 0  # the first that the method changes, by Needs.last_blocks

    def forward(self, pixels: Tensor, kinds: Collection[str] = ("pooled",)) -> dict[str, Tensor]:
        """uint8 [B, H, W, 3] to features, named and shaped as in Needs.inputs."""
        raise NotImplementedError

    def embed(self, pixels: Tensor) -> Tensor:
        """The first block's [B, N, width] input."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)

    def frozen_states(self, x: Tensor) -> Tensor:
        """The input of `first_block`. Under train.bank_blocks, x is that already; otherwise it is pixels."""
        return x if x.is_floating_point() else self.run(self.embed(x), range(self.first_block))

    def run(self, states: Tensor, blocks: Iterable[int] | None = None, adapt: Adapt | None = None) -> Tensor:
        """Through these blocks, or all of them."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)

    def project(self, states: Tensor) -> Tensor:
        """The last LayerNorm and the projection, on every token."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)


class TextTower(_Tower):
    special_positions: int  # how many more positions `states` has than its prompts have slots
    tokens_at_once: int  # how many tokens suit the device's memory in one pass

    def forward(self, prompts: Prompts, adapt: Adapt | None = None) -> Tensor:
        """[P, feature_dim]. `adapt` gets some of the tokens at a time, so it must treat each by itself."""
        raise NotImplementedError

    def states(self, prompts: Prompts, adapt: Adapt | None = None) -> Tensor:
        """[P, L, width] after the last block: any start token, the slots, the end token, and SigLIP's last position."""
        raise NotImplementedError
