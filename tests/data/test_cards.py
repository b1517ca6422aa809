"""The validation of method cards and dataset cards."""

import pytest

from czsl_bench.config.cards import MethodCard, read_card
from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from support import write


def method_card(protocol):
    return read_card(MethodCard, write("mine.toml", f"[authors_protocol.cgqa]\n{protocol}"))


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        ('wrods = "glove"', "there is no setting 'wrods'. Did you mean 'words'"),
        ('world = "flat"', "world cannot be 'flat'"),
        ("finetune = true\nviews = 16", "a backbone that is fine-tuned has no bank"),
    ],
)
def test_a_mistake_in_the_authors_protocol_is_named(protocol, message):
    with pytest.raises(UserError, match=rf"mine\.toml: authors_protocol\.cgqa: {message}"):
        method_card(protocol)


def test_the_authors_protocol_holds_only_what_it_states():
    card = method_card('finetune = true\nwords = ["fasttext", "word2vec"]')
    assert card.authors_protocol == {"cgqa": {"finetune": True, "words": ["fasttext", "word2vec"]}}


def test_cgqa_has_more_unseen_than_seen_val_pairs():
    counts = registry.dataset_card(registry.datasets()["cgqa"][0]).counts
    assert (counts["val_seen_pairs"], counts["val_unseen_pairs"]) == (1040, 1252)
