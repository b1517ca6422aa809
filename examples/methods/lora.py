from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn import functional as F

from czsl_bench.api import Method, Needs
from czsl_bench.layers import Words


class Lora(Method):
    """Trains low-rank adapters inside the image encoder."""

    class Config(Method.Config):
        rank: int = 8
        layers: tuple[str, ...] = ("q_proj", "v_proj")  # CLIP and SigLIP; "qkv" in timm's ViTs, "conv2" in a ResNet

    needs = Needs(image_tower=True)  # x is now pixels, and self.image_tower is a frozen copy of the backbone

    def __init__(self, task, config):
        super().__init__(task, config)
        lora = LoraConfig(r=config.rank, lora_alpha=config.rank, target_modules=list(config.layers))
        inject_adapter_in_model(lora, self.image_tower.network)
        self.words = Words(task)
        self.head = nn.Linear(task.feature_dim, self.words.width)

    def embed_images(self, x):
        return F.normalize(self.head(self.image_tower(x)["pooled"]), dim=1)

    def embed_pairs(self, pairs):
        attrs, objs = self.words(pairs)
        return F.normalize(attrs + objs, dim=1)

    def forward(self, batch):
        cosines = self.score(self.embed_images(batch.x), self.embed_pairs(self.seen))
        return {"ce": F.cross_entropy(20 * cosines, batch.pair)}
