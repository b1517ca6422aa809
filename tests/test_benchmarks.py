"""The benchmarks that reach into the harness still fit it. Nothing is timed here."""

import re

from benchmarks import guards, limits
from support import TOY


def test_the_guards_that_are_timed_exist_and_a_seed_runs_through_them(toy):
    share = guards._warm_seed("compcos", str(toy), TOY, guards._GUARDS + guards._CHECKS)
    assert re.fullmatch(r"[\d.]+% of [\d.]+ s", share)


def test_the_open_world_takes_a_method_whose_embedding_is_a_tuple():
    _, share, _ = limits._score_open_world("symnet", limit=-1)
    assert share == 0
