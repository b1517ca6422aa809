"""GraphEmb, or CGE: Naeem, Xian, Tombari and Akata, "Learning Graph Embeddings for Compositional Zero-Shot
Learning", CVPR 2021.

Attributes, objects and pairs are the nodes of a graph, with a triangle for each pair and self loops. Two graph
convolutions turn their word vectors into the pairs' classifiers: G = A drop(ReLU(A drop(H) W1 + b1)) W2 + b2.

A pair's row of A is the mean of itself, its attribute and its object. So the wide hidden layer is needed only for
the words and for the pairs that are asked for, never for the whole graph.
"""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Needs, Task


class GraphEmb(Method):
    """GraphEmb (CGE): computes each pair's classifier with a graph convolutional network over words and pairs."""

    class Config(Method.Config):
        """The hyperparameters of GraphEmb."""

        hidden: PositiveInt = 4096
        """The width of the hidden layer between the two graph convolutions."""
        dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability at the input of each graph convolution."""
        image_embedder: Literal["identity", "linear"] = "identity"
        """How images are embedded.

        `"identity"` uses the backbone's feature unchanged. `"linear"` applies a linear layer to the width of the word
        vectors, and a ReLU.
        """

    needs = Needs(heldout=True)
    config: Config
    words: Tensor  # the inputs H of the word nodes: the attributes, then the objects
    ends: Tensor  # the two word nodes of each pair node; the seen pairs come first
    links: Tensor  # 1 between two word nodes that make a pair
    pair_counts: Tensor  # the number of pairs of each word node

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        assert task.heldout is not None
        words = torch.cat([task.attr_vectors, task.obj_vectors])
        ends = self.word_nodes(torch.cat([task.seen, task.heldout]))
        links = torch.zeros(len(words), len(words))
        links[ends[:, 0], ends[:, 1]] = links[ends[:, 1], ends[:, 0]] = 1
        self.register_buffer("words", words, persistent=False)
        self.register_buffer("ends", ends, persistent=False)
        self.register_buffer("links", links, persistent=False)
        self.register_buffer("pair_counts", links.sum(1, keepdim=True), persistent=False)

        linear = config.image_embedder == "linear"
        width = words.shape[1] if linear else task.feature_dim
        self.image_embedder = nn.Sequential(nn.Linear(task.feature_dim, width), nn.ReLU()) if linear else nn.Identity()
        self.first = nn.Linear(words.shape[1], config.hidden)
        self.second = nn.Linear(config.hidden, width)
        self.dropout = nn.Dropout(config.dropout)

    def word_nodes(self, pairs: Tensor) -> Tensor:
        """Returns the [P, 2] indices of each pair's attribute node and object node."""
        return torch.stack([pairs[:, 0], len(self.task.attrs) + pairs[:, 1]], dim=1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        pairs = self.dropout(F.embedding_bag(self.ends, self.words, mode="mean"))
        pair_sums = (
            torch.zeros_like(self.words).index_add_(0, self.ends[:, 0], pairs).index_add_(0, self.ends[:, 1], pairs)
        )
        seen = slice(len(self.seen))
        g = self.convolve(self.dropout(self.words), pair_sums, pairs[seen], self.ends[seen])
        return {"ce": F.cross_entropy(self.score(self.embed_images(batch.x), g), batch.pair)}

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        # Without dropout, a pair's input is the mean of its two words, so the sums need no pass over all pairs.
        pair_sums = (self.pair_counts * self.words + self.links @ self.words) / 2
        ends = self.word_nodes(pairs)
        return self.convolve(self.words, pair_sums, self.words[ends].mean(1), ends)

    def convolve(self, words: Tensor, pair_sums: Tensor, pairs: Tensor, ends: Tensor) -> Tensor:
        """Returns the rows of G, which are the classifiers, for some pairs.

        Args:
            words: The inputs of all word nodes.
            pair_sums: For each word node, the sum of the inputs of all its pairs.
            pairs: The inputs of the requested pairs.
            ends: The two word nodes of each requested pair.
        """

        def triangle_means(word_rows: Tensor, pair_rows: Tensor) -> Tensor:
            return (pair_rows + word_rows.index_select(0, ends[:, 0]) + word_rows.index_select(0, ends[:, 1])) / 3

        word_means = (words + self.links @ words + pair_sums) / (1 + 2 * self.pair_counts)
        hidden = self.first(torch.cat([word_means, triangle_means(words, pairs)])).relu_()
        # Rows of A sum to 1, so the bias may be added before the mean.
        output = self.second(self.dropout(hidden))
        return F.normalize(triangle_means(*output.split([len(words), len(pairs)])), dim=1)

    def embed_images(self, x: Tensor) -> Tensor:
        return self.image_embedder(x)
