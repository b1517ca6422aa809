"""Prompts, the frozen text encoder, and the towers (image and text encoders) that a method can own and change."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)
_TEXTS_AT_ONCE = 64
Adapt = Callable[[int, int, Tensor, Tensor], Tensor]
"""An adapter, which a tower calls as `adapt(block, sublayer, h, y)`.

`h` is the residual stream, and `y = sublayer(LayerNorm(h))` is the output of the sublayer. The tower adds both `y` and
the adapter's result to `h`. Sublayer 0 is the attention, and sublayer 1 is the MLP.
"""


class Prompts(NamedTuple):
    """P prompts, each of which is a shared prefix followed by one name from each list in `parts`.

    In this form, a text tower can encode the tokens that several prompts share only once.
    """

    prefix: Tensor
    """The [tokens, width] vectors with which every prompt starts."""
    parts: Sequence[tuple[Tensor, Tensor]]
    """The lists of names. Each holds the [N, L, width] padded token vectors of N names, and their [N] lengths.
    """
    rows: Tensor
    """The [P, len(parts)] indices of each prompt's names."""
    chunk: int | None = None
    """The number of prompts that are encoded together. By default, it depends on the device's memory."""
    kept: int | None = None
    """The number of prompts whose activations are kept for the backward pass. The others are recomputed.

    By default, the number depends on the device's memory.
    """

    def slots(self) -> int:
        """Returns the largest number of tokens that a prompt can have."""
        return len(self.prefix) + sum(names.shape[1] for names, _ in self.parts)

    def padded(self) -> tuple[Tensor, Tensor]:
        """Returns the prompts with each name padded to the length of its list.

        Returns:
            The [P, slots, width] token vectors, and a [P, slots] mask that is false for padding.
        """
        vectors = [self.prefix.expand(len(self.rows), -1, -1)]
        counted = [self.rows.new_ones((len(self.rows), len(self.prefix)), dtype=torch.bool)]
        for (names, lengths), rows in zip(self.parts, self.rows.unbind(1), strict=True):
            vectors.append(names.index_select(0, rows))
            counted.append(torch.arange(names.shape[1], device=rows.device) < lengths[rows, None])
        return torch.cat(vectors, dim=1), torch.cat(counted, dim=1)

    def packed(self) -> tuple[Tensor, Tensor]:
        """Returns the prompts with all padding moved to the end, as the arguments for `TextEncoder.encode`.

        Returns:
            The [P, slots, width] token vectors, and the [P] lengths of the prompts.
        """
        vectors, counted = self.padded()
        order = (~counted).byte().argsort(dim=1, stable=True)
        return vectors.take_along_dim(order[..., None], dim=1), counted.sum(1)


class TextEncoder(Protocol):
    """The backbone's frozen text encoder. It is not an `nn.Module`, so it is not saved in a method's checkpoints."""

    logit_scale: float
    """The factor by which the pretrained model multiplies the cosine similarity of an image and a text."""
    longest: int
    """The largest number of tokens that a text can have."""

    def token_vectors(self, text: str, opening: bool = False) -> Tensor:
        """Returns the [tokens, width] input embeddings of a text, without start, end or padding tokens.

        Args:
            text: The text to tokenize.
            opening: Set this to True for the text that starts a prompt. SigLIP 2 uses other tokens for a word that has
                no space before it.
        """

    def encode(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        """Encodes sequences of token vectors. Gradients flow back to the vectors.

        Args:
            vectors: The [P, L, width] token vectors, padded at the end.
            lengths: The [P] numbers of tokens without the padding.

        Returns:
            The [P, feature_dim] text features.
        """

    def encode_prompts(self, prompts: Prompts) -> Tensor:
        """Returns the [P, feature_dim] features of prompts.

        The result is that of `encode`, but the prompts are encoded in chunks, and shared tokens are encoded only once.
        """
        return self.encode(*prompts.packed())

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Returns the [len(texts), feature_dim] features of plain sentences.

        Texts with more than `longest` tokens are truncated, and a warning says how many were.
        """
        if isinstance(texts, str):
            raise TypeError("encode_texts takes a list of texts.")
        encoded = []
        truncated_count = 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            whole = [self.token_vectors(text, opening=True) for text in texts[start : start + _TEXTS_AT_ONCE]]
            truncated_count += sum(len(tokens) > self.longest for tokens in whole)
            kept = [tokens[: self.longest] for tokens in whole]
            lengths = torch.tensor([len(tokens) for tokens in kept])
            encoded.append(self.encode(nn.utils.rnn.pad_sequence(kept, batch_first=True), lengths))
        if truncated_count:
            log.warning(
                f"encode_texts cut {truncated_count} of {len(texts)} texts to their first {self.longest} tokens."
            )
        return torch.cat(encoded)


class _Tower(nn.Module):
    """A method's own copy of the backbone's image or text encoder. See docs/guides/clip.md for a guide.

    A tower is frozen at first. In the method's `__init__`, you can add modules to it or unfreeze its parameters. The
    tower's pretrained layers stay in eval mode, and checkpoints hold only what you added or unfroze.
    """

    network: Any
    """The underlying module from torchvision, timm or transformers."""
    projection: Any
    """The module that projects into the joint image-text space (CLIP and SigLIP only).

    For SigLIP's image tower, it is the identity.
    """
    width: int
    """The width of the hidden states (CLIP and SigLIP only)."""
    depth: int
    """The number of transformer blocks (CLIP and SigLIP only)."""
    activation: Callable[[Tensor], Tensor]
    """The activation function of the blocks' MLPs (CLIP and SigLIP only)."""

    def pool(self, states: Tensor) -> Tensor:
        """Turns the last block's [B, N, width] states into [B, feature_dim] features.

        This applies the last LayerNorm and the tower's own pooling. Only CLIP and SigLIP support it.
        """
        raise NotImplementedError(_ONLY_TRANSFORMERS)


_ONLY_TRANSFORMERS = (
    "Only CLIP and SigLIP can be run block by block. Use one of them as protocol.backbone. "
    "If the method sets Needs(text=True), other backbones are refused before training starts."
)


class ImageTower(_Tower):
    """A method's own copy of the backbone's image encoder. See docs/guides/clip.md for a guide.

    The tower is frozen until the method adds modules to it or unfreezes its parameters. `forward` works for every
    backbone. The other functions work only for CLIP and SigLIP.
    """

    class_tokens: int
    """The number of class tokens: 1 for CLIP and 0 for SigLIP."""
    checkpointing: bool
    """The value of `train.gradient_checkpointing`, so that a method can apply it to its own large layers too."""
    first_block = 0
    """The index of the first block that the method changes. It is computed from `Needs.last_blocks`."""

    def forward(self, pixels: Tensor, kinds: Collection[str] = ("pooled",)) -> dict[str, Tensor]:
        """Computes the features of images.

        Args:
            pixels: The uint8 [B, H, W, 3] images.
            kinds: The names of the features to return, as in `Needs.inputs`.

        Returns:
            A tensor for each name, with the shape that `Needs.inputs` describes.
        """
        raise NotImplementedError

    def embed(self, pixels: Tensor) -> Tensor:
        """Turns uint8 [B, H, W, 3] images into the [B, N, width] input of the first block."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)

    def frozen_states(self, x: Tensor) -> Tensor:
        """Returns the [B, N, width] input of `first_block`.

        Args:
            x: The pixels. With `train.bank_blocks`, `x` already holds the states, and is returned unchanged.
        """
        return x if x.is_floating_point() else self.run(self.embed(x), range(self.first_block))

    def run(self, states: Tensor, blocks: Iterable[int] | None = None, adapt: Adapt | None = None) -> Tensor:
        """Runs [B, N, width] states through transformer blocks, and returns the new states.

        Args:
            states: The input of the first of these blocks.
            blocks: The indices of the blocks. By default, all blocks are run.
            adapt: An adapter, whose result is added to the output of each sublayer.
        """
        raise NotImplementedError(_ONLY_TRANSFORMERS)

    def project(self, states: Tensor) -> Tensor:
        """Applies the last LayerNorm and the projection to every token of the [B, N, width] states."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)


class TextTower(_Tower):
    """A method's own copy of the backbone's text encoder. See docs/guides/clip.md for a guide.

    The tower is frozen until the method adds modules to it or unfreezes its parameters.
    """

    special_positions: int
    """The number of positions for special tokens, which `states` adds to the slots of the prompts."""
    tokens_at_once: int
    """The number of tokens that fit into the device's memory in one pass."""

    def forward(self, prompts: Prompts, adapt: Adapt | None = None) -> Tensor:
        """Returns the [P, feature_dim] features of prompts.

        Args:
            prompts: The P prompts.
            adapt: An adapter. It gets only some of the tokens in each call, so it must treat each token separately.
        """
        raise NotImplementedError

    def states(self, prompts: Prompts, adapt: Adapt | None = None) -> Tensor:
        """Returns the [P, L, width] states after the last block.

        The L positions are the start token (if the model has one), the prompt's slots, the end token and, for SigLIP,
        the last position of the padded sequence.
        """
        raise NotImplementedError
