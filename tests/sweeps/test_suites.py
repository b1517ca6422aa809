"""The suites that come with the project."""

from pathlib import Path

import pytest

import czsl_bench
from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from czsl_bench.sweeps.suites import make_sweep_spec
from support import TOY, invoke, plan, sets, without_ray, write

WITH_TEXT = ("zero-shot", "coop", "csp", "troika", "dfsp", "caila")
# tests/methods plans these, which need a text side or a published dataset.
ELSEWHERE = {"authors", "clip", "fashion-troika"}


@pytest.mark.parametrize("name", sorted(set(registry.suites()) - ELSEWHERE))
def test_suites_are_valid(toy, name):
    order = make_sweep_spec([], [], {}, suite=Path(name))
    methods = [method for method in order.methods if method not in WITH_TEXT]
    planned = plan(",".join(methods), toy, suite=Path(name))
    # The toy's own protocol outweighs a suite's, so variants that differ only there are one experiment.
    variants = {"oadis-words": 1, "fashion-claims": 2}.get(name, max(len(order.variants), 1))
    assert len(planned.experiments) == len(methods) * variants


def test_a_suite_is_found_by_its_name_from_any_folder():
    def methods(suite):
        return make_sweep_spec([], [], {}, suite=Path(suite)).methods

    assert len(paper := methods(registry.suites()["oadis-paper"])) > 1
    assert methods("oadis-paper") == methods("suites/oadis-paper.toml") == paper
    write("suites/oadis-paper.toml", 'methods = "tmn"\ndatasets = "shapes"')
    assert methods("oadis-paper") == ["tmn"]
    for wanted in ("oadis-papr", "elsewhere/oadis-paper.toml"):
        with pytest.raises(UserError, match="Did you mean 'oadis-paper'"):
            methods(wanted)


def test_a_suite_is_planned_run_in_both_worlds_and_read_from_python(toy, monkeypatch):
    without_ray(monkeypatch)
    suite = write(
        "suite.toml",
        f'methods = "compcos"\ndatasets = ["{toy}"]\nseeds = 1\nrescore = true\n'
        "[variants.narrow]\nmethod.hidden = 8\n[variants.usual]\n",
    )
    assert "4 trials, each on 1 core" in invoke("run", "--suite", suite, "--dry-run", *sets(TOY)).stdout
    assert "0 done, 0 running, 0 failed, 4 missing" in invoke("status", "--suite", suite, *sets(TOY)).stdout
    assert not Path("runs").exists() and not list(Path("cache").rglob("*.f16"))
    invoke("run", "--suite", suite, *sets(TOY))
    found = set(czsl_bench.load_results()[["name", "world", "n"]].itertuples(index=False))
    assert found == {(f"compcos ({name})", world, 1) for name in ("narrow", "usual") for world in ("closed", "open")}
    means = czsl_bench.load_results(per_seed=True).groupby("id")["test_auc@1"].mean()
    assert czsl_bench.load_results().set_index("id")["test_auc@1"].to_dict() == pytest.approx(means.to_dict())
    with pytest.raises(czsl_bench.UserError, match="Did you mean 'oadis'"):
        czsl_bench.run("oadiss", toy)
