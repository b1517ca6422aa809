"""The text side of CLIP and SigLIP, run on token vectors that a method supplies."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from czsl_bench import devices
from czsl_bench.api import Adapt, Prompts, TextEncoder, TextTower
from czsl_bench.errors import UserError
from czsl_bench.features.backbones.transformer_block import recomputed, run_block
from czsl_bench.system import usable_memory

_TOKENS_AT_ONCE = 1024  # on a CPU
_SHARE_OF_MEMORY_KEPT = 0.25
Encode = Callable[[Tensor], Tensor]  # maps a chunk of Prompts.rows to the states after the last block


class Tokenizer(NamedTuple):
    """A model's tokenizer and its special tokens."""

    ids: Callable[[str], list[int]]  # without special tokens
    start: list[int]  # one token, or none
    end: int
    padding: int
    space: str = ""  # the text to put before a word that is not the first


class _HfTextTower(TextTower):
    special_positions = 2
    start: Tensor
    end: Tensor
    padding: Tensor

    def __init__(self, network: Any, tokenizer: Tokenizer, device: torch.device, checkpointing: bool) -> None:
        super().__init__()
        self.network = network
        config = network.config
        self.width = config.hidden_size
        self.depth = len(network.encoder.layers)
        self.activation = network.encoder.layers[0].mlp.activation_fn
        self.max_length = config.max_position_embeddings
        for name, ids in (("start", tokenizer.start), ("end", [tokenizer.end]), ("padding", [tokenizer.padding])):
            self.register_buffer(name, network.embeddings.token_embedding.weight[ids], persistent=False)
        self.tokens_at_once = _TOKENS_AT_ONCE * devices.scale(device)
        found = devices.memory(device)
        token_bytes = 4 * self.depth * (8 * self.width + 2 * config.intermediate_size)  # kept for the backward pass
        room = 0 if checkpointing else _SHARE_OF_MEMORY_KEPT * (found.total if found else usable_memory())
        self.kept_tokens = int(room / token_bytes)

    def forward(self, prompts: Prompts, adapt: Adapt | None = None) -> Tensor:
        return self.pool(self._in_chunks(prompts, adapt, last_only=True))

    def states(self, prompts: Prompts, adapt: Adapt | None = None) -> Tensor:
        return self._in_chunks(prompts, adapt, last_only=False)

    def pool(self, states: Tensor) -> Tensor:
        return self.projection(self.network.final_layer_norm(states[:, -1]))

    def _in_chunks(self, prompts: Prompts, adapt: Adapt | None, last_only: bool) -> Tensor:
        self._require_room(prompts)
        encode, tokens = self._encoder(prompts, adapt, last_only)
        chunk = prompts.chunk or max(self.tokens_at_once // tokens, 1)
        kept = self.kept_tokens // tokens if prompts.kept is None else prompts.kept
        encoded = []
        for index, rows in enumerate(prompts.rows.split(chunk)):
            encoded.append(recomputed(encode, rows) if index * chunk + len(rows) > kept else encode(rows))
        return torch.cat(encoded)

    def _encoder(self, prompts: Prompts, adapt: Adapt | None, last_only: bool) -> tuple[Encode, int]:
        """Does the work that the prompts share.

        Returns a function for the rest, and the tokens left for each prompt.
        """
        raise NotImplementedError

    def _require_room(self, prompts: Prompts) -> None:
        special_tokens = len(self.start) + len(self.end)
        # The shapes nearly always show that the prompts fit, and then we need not read from the device.
        if special_tokens + prompts.slots() > self.max_length:
            length = special_tokens + int(prompts.packed()[1].max())
            if length > self.max_length:
                raise UserError(
                    f"A prompt has {length} tokens; this backbone takes {self.max_length}. Shorten the names, or "
                    "give whole sentences to text.encode_texts, which cuts them."
                )


class _Past(NamedTuple):
    """The cached results for the first token slots of N prompts."""

    counted: Tensor  # [N, L]: which slots hold a token
    states: Tensor  # [N, L, width]
    attended: list[tuple[Tensor, Tensor]]  # each block's keys and values


class CausalTextTower(_HfTextTower):
    """CLIP's text tower. Its attention is causal, so the prefix and each name of the first part are run only once."""

    def __init__(self, model: Any, tokenizer: Tokenizer, device: torch.device, checkpointing: bool) -> None:
        super().__init__(model.text_model, tokenizer, device, checkpointing)
        self.projection = model.text_projection

    def _encoder(self, prompts: Prompts, adapt: Adapt | None, last_only: bool) -> tuple[Encode, int]:
        opening = torch.cat([self.start, prompts.prefix])[None]
        past = self._extend(None, None, opening, torch.ones_like(opening[..., 0], dtype=torch.bool), adapt)
        shared = int(len(prompts.parts) > 1)
        if shared:
            vectors, lengths = prompts.parts[0]
            counted = torch.arange(vectors.shape[1], device=lengths.device) < lengths[:, None]
            past = self._extend(past, torch.zeros_like(lengths), vectors, counted, adapt)

        def encode(rows: Tensor) -> Tensor:
            vectors, counted = Prompts(prompts.prefix[:0], prompts.parts[shared:], rows[:, shared:]).padded()
            vectors = torch.cat([vectors, self.end.expand(len(rows), -1, -1)], dim=1)
            counted = F.pad(counted, (0, 1), value=True)
            leading = rows[:, 0] * shared  # the row of `past` that each prompt continues
            return self._extend(past, leading, vectors, counted, adapt, last_only, final=True).states

        return encode, 1 + sum(vectors.shape[1] for vectors, _ in prompts.parts[shared:])

    def _extend(
        self,
        past: _Past | None,
        rows: Any,
        vectors: Tensor,
        counted: Tensor,
        adapt: Adapt | None,
        last_only: bool = False,
        final: bool = False,
    ) -> _Past:
        """Runs more token slots. Row i continues row `rows[i]` of `past`. An empty slot takes no position."""
        new = vectors.shape[1]
        if past is not None:
            counted = torch.cat([past.counted[rows], counted], dim=1)
        slots = torch.arange(counted.shape[1], device=counted.device)
        mask = (counted[:, None] & (slots <= slots[-new:, None]))[:, None]
        states = vectors + self.network.embeddings.position_embedding(counted.cumsum(1)[:, -new:] - 1)
        attended = []
        for index, block in enumerate(self.network.encoder.layers):
            earlier = [] if past is None else [x.index_select(0, rows) for x in past.attended[index]]
            states, own = run_block(block, index, states, adapt, earlier, mask, last_only and index == self.depth - 1)
            if not final:
                attended.append(own)
        if past is not None and not last_only:
            states = torch.cat([past.states.index_select(0, rows), states], dim=1)
        return _Past(counted, states, attended)


class PaddedTextTower(_HfTextTower):
    """SigLIP's text tower. It has no mask and reads its last position, so prompts are padded as in its training."""

    def __init__(self, model: Any, tokenizer: Tokenizer, device: torch.device, checkpointing: bool) -> None:
        super().__init__(model.text_model, tokenizer, device, checkpointing)

    @property
    def projection(self) -> Any:
        return self.network.head

    def _encoder(self, prompts: Prompts, adapt: Adapt | None, last_only: bool) -> tuple[Encode, int]:
        return partial(self._encode, prompts, adapt, last_only), self.max_length

    def _encode(self, prompts: Prompts, adapt: Adapt | None, last_only: bool, rows: Tensor) -> Tensor:
        vectors, lengths = Prompts(prompts.prefix, prompts.parts, rows).packed()
        places = torch.arange(self.max_length, device=rows.device)[:, None]
        ends = lengths[:, None, None]
        padded = F.pad(vectors, (0, 0, 0, self.max_length - prompts.slots()))
        states = padded.where(places < ends, self.end.where(places == ends, self.padding))
        states = states + self.network.embeddings.position_embedding.weight
        for index, block in enumerate(self.network.encoder.layers):
            states = run_block(block, index, states, adapt, last_only=last_only and index == self.depth - 1)[0]
        return states if last_only else torch.cat([states[:, : prompts.slots() + 1], states[:, -1:]], dim=1)


class HfTextEncoder(TextEncoder):
    """The api.TextEncoder of CLIP or SigLIP."""

    def __init__(self, model: Any, tokenizer: Tokenizer, device: torch.device, checkpointing: bool = False) -> None:
        self.tokenizer = tokenizer
        self.logit_scale = float(model.logit_scale.exp())
        self.table = model.text_model.embeddings.token_embedding.weight.detach()  # stays on the CPU
        kind = CausalTextTower if model.config.model_type == "clip" else PaddedTextTower
        self.tower = kind(model, tokenizer, device, checkpointing).to(device).eval()
        self.longest = self.tower.max_length - len(tokenizer.start) - 1

    def token_vectors(self, text: str, opening: bool = False) -> Tensor:
        if not (ids := self.tokenizer.ids(text if opening else self.tokenizer.space + text)):
            raise UserError(f"The name '{text}' has no tokens in this backbone. Rename it.")
        return self.table[ids]

    def encode(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        vectors = vectors.to(self.tower.end.device)
        rows = torch.arange(len(vectors), device=vectors.device)[:, None]
        whole = len(vectors)  # the caller chooses its own chunks
        return self.tower(Prompts(vectors[0, :0], [(vectors, lengths.to(vectors.device))], rows, whole, whole))

    def encode_prompts(self, prompts: Prompts) -> Tensor:
        return self.tower(prompts)
