"""An epoch's order, views and partners, and its division among ranks."""

import pytest
import torch

from czsl_bench.api import Needs
from czsl_bench.training.sampler import Sampler, batch_shards

PAIRS = torch.tensor([[0, 0], [0, 0], [0, 1], [0, 2], [0, 2], [0, 2], [1, 0], [1, 3], [2, 4]])


def test_partners_are_uniform_over_the_right_images():
    sampler, counts = Sampler(PAIRS, 4, 0, Needs(partners=True)), torch.zeros(2, 9, 9)
    for epoch in range(1500):
        main, *partners = sampler.epoch(epoch).roles
        for side, samples in enumerate(partners):
            counts[side, main.images[samples.found], samples.images[samples.found]] += 1
    for side in (0, 1):
        allowed = (PAIRS[:, None, side] == PAIRS[:, side]) & (PAIRS[:, None, 1 - side] != PAIRS[:, 1 - side])
        assert torch.equal(counts[side] > 0, allowed)
        torch.testing.assert_close(
            counts[side] / 1500, allowed / allowed.sum(1, keepdim=True).clamp(min=1), atol=0.05, rtol=0
        )


def test_a_rare_partner_is_drawn_by_the_inverse_square_of_its_pairs_count():
    pairs = torch.tensor([[0, 0]] * 5000 + [[1, 0]] + [[2, 0]] * 3 + [[0, 1]])
    main, partners = Sampler(pairs, 4, 0, Needs(rare_partner=True)).epoch(0).roles
    assert main.images[~partners.found].tolist() == partners.images[~partners.found].tolist() == [5004]
    weights = torch.tensor([1, 1 / 9, 1 / 9, 1 / 9])
    counts = (partners.images[main.images < 5000] - 5000).bincount()
    torch.testing.assert_close(counts / 5000, weights / weights.sum(), atol=0.02, rtol=0)


def test_a_second_view_is_any_other_with_equal_chance():
    for role in Sampler(PAIRS.repeat(400, 1), 4, 0, Needs(partners=True)).epoch(0).roles:
        shares = ((role.second_views - role.views) % 4).bincount() / 3600
        torch.testing.assert_close(shares, torch.tensor([0, 1 / 3, 1 / 3, 1 / 3]), atol=0.03, rtol=0)
        assert shares[0] == 0


def test_an_image_goes_through_its_views_in_turn():
    mains = [Sampler(PAIRS, 4, 3, Needs()).epoch(epoch).roles[0] for epoch in range(5)]
    views = torch.stack([main.views[main.images.argsort()] for main in mains])
    assert all(sorted(main.images.tolist()) == list(range(9)) for main in mains)
    assert (views.diff(dim=0) % 4 == 1).all() and len(views[0].unique()) > 1
    assert not torch.equal(mains[0].images, mains[1].images)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("images", [2, 16, 17, 18, 19, 21, 45])
def test_ranks_weigh_every_image_alike(images, ranks):
    weights = torch.zeros(images, dtype=torch.float64)
    for rank in range(ranks):
        for share in batch_shards(images, 8, rank, ranks):
            assert len(weights[share.places]) >= 2
            weights[share.places] += share.weight * share.batch_size / len(weights[share.places]) / ranks
    torch.testing.assert_close(weights, torch.ones_like(weights))


def test_views_of_their_own_are_independent_of_the_epochs():
    sampler = Sampler(torch.zeros(4000, 2, dtype=torch.long), 16, 0, Needs())
    trained, own, next_own = (sampler.in_order(*each).roles[0].views for each in ((0,), (0, True), (1, True)))
    for other in (trained, next_own):
        assert (own == other).float().mean() == pytest.approx(1 / 16, abs=0.015)
