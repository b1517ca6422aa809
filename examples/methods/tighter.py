from czsl_methods.compcos import CompCos


class Tighter(CompCos):
    """CompCos with an extra loss that keeps the attribute vectors small."""

    class Config(CompCos.Config):
        word_decay: float = 0.01

    def forward(self, batch):
        losses = super().forward(batch)
        return losses | {"words": self.config.word_decay * self.words.attrs.square().mean()}
