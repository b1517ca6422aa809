"""Trains a model in its own loop, with the data and the evaluator of czsl-bench.

Usage: python own_loop.py [DATASET] [EPOCHS]. It writes checkpoint.pt, val.npz and test.npz into the working folder.
"""

import sys

import numpy as np
import torch
from methods.ported.model import PairClassifier
from torch.nn import functional as F
from torch.utils.data import DataLoader

import czsl_bench


@torch.no_grad()
def scores_of(model, split):
    model.eval()
    return torch.cat([model(batch, split.pairs) for batch in DataLoader(split, batch_size=256)])


def main(name="shapes", epochs=10):
    train, val, test = (czsl_bench.dataset(name, split) for split in ("train", "val", "test"))
    torch.manual_seed(0)
    model = PairClassifier(len(train.attrs), len(train.objs))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    best_auc = -1
    for epoch in range(int(epochs)):
        train.set_epoch(epoch)  # each image gets the view that the harness gives it in this epoch
        model.train()
        for batch in DataLoader(train, batch_size=32, shuffle=True, drop_last=True):
            optimizer.zero_grad()
            F.cross_entropy(model(batch, train.pairs), batch.pair).backward()
            optimizer.step()
        auc = czsl_bench.evaluate(scores_of(model, val), dataset=val)["auc@1"]
        print(f"Epoch {epoch + 1}: val AUC {auc:.1f}")
        if auc > best_auc:
            best_auc = auc
            torch.save(model.state_dict(), "checkpoint.pt")

    model.load_state_dict(torch.load("checkpoint.pt"))
    for file, split in (("val.npz", val), ("test.npz", test)):
        arrays = {"labels": split.labels, "pairs": split.pair_names, "seen": split.seen, "images": split.images}
        np.savez(file, scores=scores_of(model, split), **arrays)
    metrics = czsl_bench.evaluate(scores_of(model, test), dataset=test)
    print(f"Test AUC {metrics['auc@1']:.1f}, HM {metrics['hm@1']:.1f}")
    return metrics


if __name__ == "__main__":
    main(*sys.argv[1:])
