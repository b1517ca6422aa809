"""The setting `authors_protocol`, and the protocols in the built-in methods' cards."""

import logging
import tomllib

import pytest
import torch

from czsl_bench.config.cards import DatasetCard
from czsl_bench.config.precedence import UserSettings
from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.reporting.quotes import built_in_quotes
from support import PLUGIN, plan, write

METHODS = ["ade", "canet", "cot", "ivr", "visprod"]


def resolve(name, dataset, **settings):
    entry = registry.methods()[name][0]
    plugin, card = Plugin.read(entry), registry.method_card(entry)
    return UserSettings.load(settings).resolve(name, card, plugin.load().Config, dataset, DatasetCard())


def test_the_authors_protocol_comes_from_the_card_and_yields_to_the_user():
    protocol = resolve("canet", "mit-states", authors_protocol=True).protocol
    assert (protocol.words, protocol.views, protocol.finetune) == (("fasttext", "word2vec"), 0, False)
    protocol = resolve("cot", "cgqa", authors_protocol=True, protocol={"words": "random"}).protocol
    assert (protocol.words, protocol.views, protocol.finetune) == (("random",), "fresh", True)
    assert resolve("canet", "mit-states").protocol.words == ("glove",)


def test_the_authors_protocol_holds_the_methods_own_settings_too(own_toy, clip):
    assert resolve("troika", "cgqa", authors_protocol=True).method["eval_mode_after_first_epoch"]
    assert resolve("oadis", "ut-zappos", authors_protocol=True).train.eval_from == 50
    assert resolve("cot", "cgqa", authors_protocol=True).protocol.normalize == "imagenet"
    assert resolve("ade", "cgqa", authors_protocol=True, train={"epochs": 3}).train.epochs == 3
    wording = resolve("caila", "ut-zappos", authors_protocol=True).method["wording"]
    own_toy.write_text(own_toy.read_text().replace(",dark grey,", ",Hair.Calf,"))
    spec = plan("caila", own_toy, clip | {"method.wording": wording}).experiments[0].experiment.model_spec
    method = spec.build(0, torch.device("cpu")).method
    row = [attr.lower() for attr in method.task.attrs].index("hair.calf")
    assert len(wording) == 15 and torch.equal(method.names[row], method.text.token_vectors("hairy leather"))


def test_every_protocol_that_the_suite_runs_is_valid_and_has_the_authors_preset():
    suite = tomllib.loads(registry.suites()["authors"].read_text())
    for name in METHODS:
        card = registry.method_card(registry.methods()[name][0])
        assert (
            {quote.dataset for quote in built_in_quotes() if quote.method == name}
            <= card.authors_protocol.keys()
            <= set(suite["datasets"])
        )
        assert card.authors_protocol.keys() == {dataset for dataset, preset in card.presets.items() if preset.authors}
        for dataset in card.authors_protocol:
            assert resolve(name, dataset, **suite["settings"]).preset == dataset


def test_all_skips_a_method_without_its_authors_protocol_and_naming_it_is_an_error(toy, caplog):
    write("methods/mine.py", PLUGIN)
    write("methods/mine.toml", '[authors_protocol.toy]\nworld = "open"\n[presets.shapes]\n')
    with caplog.at_level(logging.INFO):
        (planned,) = plan("all", toy, suite=registry.suites()["authors"]).experiments
    assert (planned.entry.name, planned.experiment.settings.protocol.world) == ("mine", "open")
    (note,) = [message for message in caplog.messages if message.startswith("Skipped")]
    assert all(name in note for name in METHODS) and "no authors' protocol for toy" in note
    with pytest.raises(UserError, match="ade has no authors' protocol for toy"):
        plan("all,ade", toy, {"authors_protocol": True})
