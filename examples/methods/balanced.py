from czsl_methods.compcos import CompCos


class Balanced(CompCos):
    """CompCos that draws each training pair equally often."""

    def sample_weights(self, training, epoch):
        return 1 / self.task.seen_counts[training.pair]
