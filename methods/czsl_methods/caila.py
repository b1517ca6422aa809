"""CAILA: Zheng, Zhu and Nevatia, "Concept-Aware Intra-Layer Adapters for Compositional Zero-Shot Learning", WACV 2024.

Both towers run once for attributes, once for objects and once for pairs, each time with adapters of that concept.
"""

import math

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, ImageTower, Needs, Task, TextTower
from czsl_bench.layers import cosines
from czsl_methods.zero_shot import ZeroShot


class Adapters(nn.Module):
    """The adapters of one concept in a tower, from block `first` on. Each adapter reads its sublayer's output."""

    def __init__(self, tower: ImageTower | TextTower, reduction: int, first: int = 0) -> None:
        super().__init__()
        self.first = first
        self.activation = tower.activation
        count = 2 * (tower.depth - first)
        narrow = max(tower.width // reduction, 1)
        self.downs = nn.ModuleList(nn.Linear(tower.width, narrow) for _ in range(count))
        self.ups = nn.ModuleList(nn.Linear(narrow, tower.width) for _ in range(count))
        for layer in (*self.downs, *self.ups):
            nn.init.zeros_(layer.get_parameter("bias"))

    def down(self, block: int, sublayer: int, output: Tensor) -> Tensor:
        return self.activation(self.downs[2 * (block - self.first) + sublayer](output))

    def up(self, block: int, sublayer: int, narrow: Tensor) -> Tensor:
        return self.ups[2 * (block - self.first) + sublayer](narrow)

    def forward(self, block: int, sublayer: int, _: Tensor, output: Tensor) -> Tensor:
        return self.up(block, sublayer, self.down(block, sublayer, output))


class CAILA(ZeroShot):
    """CAILA: adds separate adapters for attributes, objects and pairs to both towers."""

    class Config(ZeroShot.Config):
        """The hyperparameters of CAILA."""

        reduction: PositiveInt = 4
        """The factor by which an adapter's hidden layer is narrower than its tower."""
        dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability on the pair's image feature."""
        shift_probability: float = Field(0.1, ge=0, le=1)
        """The probability of concept shift, which takes an image's attribute and object from its partners.
        """

    dropped_score = -2.0
    config: Config
    token_rows: Tensor  # [attrs + objs + 1, tokens]: the rows of `tokens` in each name, and then in "object"

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(image_tower=True, text_tower=True, partners=config.shift_probability > 0)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        image = self.image_tower
        text = self.text_tower
        for tower in (image, text):
            for module in tower.modules():
                if isinstance(module, nn.LayerNorm):
                    module.requires_grad_()
            tower.projection.requires_grad_()
        self.first_mixed = image.depth // 2
        self.image_attr, self.image_obj = (Adapters(image, config.reduction) for _ in range(2))
        self.image_mixed = Adapters(image, config.reduction, self.first_mixed)
        self.text_pair, self.text_attr, self.text_obj = (Adapters(text, config.reduction) for _ in range(3))
        self.log_scales = nn.Parameter(math.log(self.text.logit_scale) + torch.tensor([1.0, 20, 20]).log())
        self.dropout = nn.Dropout(config.dropout)

        self.prefix = self.text.token_vectors("a photo of a", opening=True)
        words = [name[:length] for name, length in zip(self.names, self.name_lengths, strict=True)]
        words.append(self.text.token_vectors("object"))
        distinct, rows = torch.cat(words).unique(dim=0, return_inverse=True)
        self.tokens = nn.Parameter(distinct)
        self.object_length = len(words[-1])
        padded = nn.utils.rnn.pad_sequence(list(rows.split([len(word) for word in words])), batch_first=True)
        self.register_buffer("token_rows", padded, persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        for_attr = for_obj = batch.x
        if batch.same_attr is not None and batch.same_obj is not None:
            shifted = (batch.uniform("concept shift") < self.config.shift_probability)[..., None, None]
            for_attr = batch.same_attr.x.where(shifted, batch.x)
            for_obj = batch.same_obj.x.where(shifted, batch.x)
        attr_states, obj_states = self.halfway(for_attr, for_obj)
        tower = self.image_tower
        later = range(self.first_mixed, self.image_tower.depth)
        attr = tower.pool(tower.run(attr_states, later, self.image_attr))
        obj = tower.pool(tower.run(obj_states, later, self.image_obj))
        image = self.dropout(self.mixed(attr_states, obj_states))
        attrs, objs = self.primitive_prompts()
        scales = self.log_scales.exp()
        return {
            "pair": F.cross_entropy(scales[0] * (image @ self.pair_prompts(self.seen, attrs, objs).T), batch.pair),
            "attr": F.cross_entropy(scales[1] * cosines(attr, attrs), batch.attr),
            "obj": F.cross_entropy(scales[2] * cosines(obj, objs), batch.obj),
        }

    def halfway(self, for_attr: Tensor, for_obj: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the first half of the image tower twice, with the attribute adapters and with the object adapters."""
        tower = self.image_tower
        early = range(self.first_mixed)
        attr_states = tower.run(tower.embed(for_attr), early, self.image_attr)
        return attr_states, tower.run(tower.embed(for_obj), early, self.image_obj)

    def mixed(self, attr_states: Tensor, obj_states: Tensor) -> Tensor:
        """Runs the second half of the image tower on both sets of states, and returns the normalised pair feature."""
        tower = self.image_tower
        states = tower.run(torch.cat([attr_states, obj_states], dim=1), range(self.first_mixed, tower.depth), self.mix)
        if tower.class_tokens:
            states = states.unflatten(1, (2, -1)).mean(1)
        return F.normalize(tower.pool(states), dim=1)

    def mix(self, block: int, sublayer: int, _: Tensor, output: Tensor) -> Tensor:
        """The adapter of the second half, which mixes the attribute's, the object's and the pair's own adapters."""
        concepts = (self.image_attr, self.image_obj, self.image_mixed)
        attr, obj, own = (adapters.down(block, sublayer, output) for adapters in concepts)
        mixed = self.image_mixed.up(block, sublayer, (attr + obj + own) / 3)
        return (self.image_attr.up(block, sublayer, attr) + self.image_obj.up(block, sublayer, obj) + mixed) / 3

    def name_parts(self) -> list[tuple[Tensor, Tensor]]:
        """Returns the token vectors and the lengths of the attributes, of the objects, and of the word "object"."""
        vectors = F.embedding(self.token_rows, self.tokens)
        word_vectors = vectors[-1:, : self.object_length]
        word_length = torch.full_like(self.name_lengths[:1], self.object_length)
        return [
            *self.attrs_and_objs(vectors[:-1, : self.names.shape[1]], self.name_lengths),
            (word_vectors, word_length),
        ]

    def primitive_prompts(self) -> tuple[Tensor, Tensor]:
        """Returns the text features of all attributes and of all objects."""
        attrs, objs, word = self.name_parts()
        return (
            self.text_tower(self.prompts(self.prefix, [attrs, word]), self.text_attr),
            self.text_tower(self.prompts(self.prefix, [objs]), self.text_obj),
        )

    def pair_prompts(self, pairs: Tensor, attrs: Tensor, objs: Tensor) -> Tensor:
        """Returns the normalised sum of each pair's own text feature and those of its attribute and its object."""
        own = self.text_tower(self.prompts(self.prefix, self.name_parts()[:2], pairs), self.text_pair)
        return F.normalize(own + attrs.index_select(0, pairs[:, 0]) + objs.index_select(0, pairs[:, 1]), dim=1)

    def start_scoring(self) -> None:
        self.primitives = self.primitive_prompts()

    def embed_images(self, x: Tensor) -> Tensor:
        return self.mixed(*self.halfway(x, x))

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return self.pair_prompts(pairs, *self.primitives)
