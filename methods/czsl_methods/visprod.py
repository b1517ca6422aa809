"""Visual Product: the baseline of Misra, Gupta and Hebert, "From Red Wine to Red Tomato", CVPR 2017.

The score is the product of the probabilities from an attribute classifier and an object classifier. The deep heads are
those of Karthik, Mancini and Akata, "KG-SP", CVPR 2022. With these heads, papers call the method VisProd++.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import AddedLater, Batch, Method, Sizes, Task
from czsl_bench.layers import mlp


class VisualProduct(Method):
    """Visual Product: multiplies the probabilities of two independent classifiers, for the attribute and the object."""

    class Config(Method.Config):
        """The hyperparameters of VisualProduct."""

        head: Literal["plain", "deep"] = "deep"
        """The type of both classifiers: `"plain"` has two layers, and `"deep"` (VisProd++) has three.
        """
        dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability in a deep head."""
        hidden: Annotated[PositiveInt, AddedLater()] = 512
        """The hidden width of a plain head. If it is not set, it is the width of the backbone's feature."""

    closed_vocabulary = True
    config: Config

    @classmethod
    def settings_for(cls, config: Config, sizes: Sizes) -> dict[str, Any]:
        uses_feature_width = config.head == "plain" and "hidden" not in config.model_fields_set
        return {"hidden": sizes.feature_dim} if uses_feature_width else {}

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.attr_head = self.head(len(task.attrs))
        self.obj_head = self.head(len(task.objs))

    def head(self, classes: int) -> nn.Module:
        """Returns a new classifier of the configured type."""
        width = self.task.feature_dim
        hidden = self.config.hidden
        if self.config.head == "plain":
            return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, classes))
        return nn.Sequential(mlp(width, 768, 1024, self.config.dropout), nn.ReLU(), nn.Linear(1024, classes))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "attr": F.cross_entropy(self.attr_head(batch.x), batch.attr),
            "obj": F.cross_entropy(self.obj_head(batch.x), batch.obj),
        }

    def embed_images(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.attr_head(x).softmax(1), self.obj_head(x).softmax(1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return pairs

    def score(self, images: tuple[Tensor, Tensor], pairs: Tensor) -> Tensor:
        p_attr, p_obj = images
        return p_attr.index_select(1, pairs[:, 0]) * p_obj.index_select(1, pairs[:, 1])
