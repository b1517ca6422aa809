"""The HTML report, in Chromium where its looks matter."""

import base64
import html
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from czsl_bench.plotting import plain_text
from czsl_bench.records.stored_metrics import OTHER
from czsl_bench.reporting.columns import COSTS, METRIC_KEYS
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.report import confusion, plots
from czsl_bench.reporting.report.panels import figure_of
from czsl_bench.reporting.report.winner import verdict
from made_up_runs import IMPORTED, NASTY, on, put, put_scored, rows
from support import invoke, needs_programs, write

MIT = on("mit-states")
# Chromium's window cannot be as narrow as a phone, so the report is put in a frame.
PHONE = """<iframe width="390" height="800" srcdoc="REPORT"></iframe><script>onload = () => {
    const page = frames[0].document, table = page.querySelector(".ranking"), box = table.parentElement;
    const labels = () => [...table.querySelectorAll("tbody tr")].map(row => row.cells[0].textContent.trim());
    const found = {title: page.title, width: page.documentElement.scrollWidth, labels: labels()};
    box.scrollLeft = 10000;
    found.scrolled = box.scrollLeft;
    found.names = [...table.querySelectorAll("tbody .name")].map(cell => cell.getBoundingClientRect());
    found.last = table.rows[1].lastElementChild.getBoundingClientRect();
    for (const _ of [1, 2]) table.querySelectorAll("th button")[2].click();
    found.sorted = labels();
    found.pictures = [...page.images].map(image => image.naturalWidth > 0);
    found.headings = [...page.querySelectorAll("h2")].map(heading => heading.textContent);
    found.text = page.body.innerText;
    document.body.textContent = JSON.stringify(found);
}</script>"""


def chromium(page, *options):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [
        *flags.split(),
        "disable-sync",
        f"user-data-dir={Path.cwd()}/profile",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]
    line = ["chromium", *(f"--{flag}" for flag in flags), "--host-resolver-rules=MAP * ~NOTFOUND", *options]
    address = write("page.html", page).resolve().as_uri()
    return subprocess.run([*line, address], capture_output=True, text=True, timeout=200).stdout


def report(*arguments):
    return invoke("table", "--format", "html", *arguments).stdout


def board():
    return Leaderboard.read(Path("runs"))


@needs_programs("chromium")
def test_every_kind_of_row_on_a_phone():
    put_scored("oadis", 0, 2, {**MIT, "seeds": 2}, peak=10), put_scored(NASTY, 0, 1, MIT)
    put("tmn", 0, changes={**MIT, "error": "boom"}), put_scored("theirs", 0, changes={**MIT, **IMPORTED})
    page = report("--published")
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    dumped = chromium('<meta charset="utf-8">' + PHONE.replace("REPORT", html.escape(page)), "--dump-dom")
    found = json.loads(html.unescape(re.search("<body>(.*)</body>", dumped, re.DOTALL)[1]))

    assert (found["title"], found["pictures"]) == ("czsl-bench report", [True] * 6)
    assert found["width"] <= 390 and found["scrolled"] > 200
    assert all(box["left"] >= 0 and box["right"] <= found["last"]["left"] for box in found["names"])
    assert found["last"]["right"] <= 390
    nasty = NASTY.replace("\x1b", " ")
    assert found["labels"][:4] == ["OADis ↗?", nasty, "TMN !", "Published, not ranked"]
    assert found["sorted"][:4] == [nasty, "OADis ↗?", "TMN !", "Published, not ranked"]
    assert found["labels"][-2:] == ["Our mean minus the published result", "OADis"]
    assert found["headings"][:2] == [
        "MIT-States: tiny, closed world",
        "MIT-States: scores from other programs, closed world",
    ]
    notes = (
        "OADis did not finish seed 1",
        "TMN failed on seed 0",
        "theirs ¶",
        "↗ marks experiments",
        "often taken for",
    )
    assert [note for note in notes if note not in found["text"]] == []
    assert not re.search("[0-9a-f]{12}", found["text"])


@needs_programs("chromium", "pdftotext")
def test_a4_loses_no_column():
    for seed in range(2):
        put_scored("a-method-with-a-long-name", seed)
    (row,) = rows()
    chromium(
        report(*(f"--columns={figure}" for figure in METRIC_KEYS)),
        "--no-pdf-header-footer",
        "--print-to-pdf=report.pdf",
    )
    boxes = subprocess.run(["pdftotext", "-bbox", "report.pdf", "-"], capture_output=True, text=True).stdout
    assert float(re.search(r'<page width="([\d.]+)"', boxes)[1]) == pytest.approx(595, abs=1)
    words = re.findall(r'yMin="([\d.]+)" xMax="([\d.]+)" yMax="([\d.]+)">(\d+\.\d)<', boxes)
    printed = [text for top, right, bottom, text in words if float(right) < 565 and float(bottom) - float(top) > 8]
    for figure in METRIC_KEYS:  # whole, within the margins, and not shrunk to fit
        printed.remove(f"{row[figure]:.1f}")


def test_thirty_methods_are_all_drawn_and_told_apart():
    names = [f"method-{number:02}" for number in range(30)]
    for number, name in enumerate(names):
        put(name, 0, 10 + 2 * number, {"format": 3, "val_curve": [{"epoch": 1, "losses": {}, "val_auc": 5}]})
    put(names[17], 0, changes=on("other"))
    (elsewhere,), series = plots.series_of(board(), Cards()).values()
    assert len({each.colour for each in series}) == 30
    assert len({(each.line["marker"], each.line["linestyle"]) for each in series}) == 30
    assert elsewhere.line == next(each.line for each in series if each.name == names[17])
    page = report("--dataset", "toy")
    for plot in ("Each seed on test", "Seen against unseen", "Learning curves"):
        drawn = "".join(base64.b64decode(svg).decode() for svg in re.findall(f'alt="{plot}.*?base64,(.*?)"', page))
        assert sorted(set(re.findall(r">(method-\d\d)[<,]", drawn))) == names
    assert page.count("<details") == 30


def test_a_ranking_drawn_in_several_plots_has_one_scale():
    for number in range(22):
        put(f"method-{number}", 0, 10 + 3 * number)
    ((ranking, series),) = plots.series_of(board(), Cards()).items()
    upper, lower = Figure().subplots(2)
    for axes, panel in zip((upper, lower), plots.seed_dots(ranking, series, "test"), strict=True):
        panel.draw(axes)
    means = [result.auc("test").mean for result in ranking.results]
    left, right = upper.get_xlim()
    assert lower.get_xlim() == (left, right) and left < min(means) < max(means) < right


def test_a_learning_curve_is_the_mean_with_its_band_and_chosen_epoch():
    peaks = (3, 5, 10)
    curves = [[e.val_auc for e in put_scored("a", seed, peak=peak).val_curve] for seed, peak in enumerate(peaks)]
    ((ranking, series),) = plots.series_of(board(), Cards()).items()
    (panel,) = plots.learning(ranking, series)
    panel.draw(axes := Figure().subplots())
    mean, std = np.mean(curves, 0), np.std(curves, 0, ddof=1)
    curve, ring = axes.lines
    np.testing.assert_allclose(curve.get_ydata(), mean)
    np.testing.assert_allclose(ring.get_xydata(), [[5, mean[4]]])
    band = axes.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 7, 1]), [mean[6] - std[6], mean[6] + std[6]])
    assert panel.legend == ["a, epoch 5"] and not rows()[0]["still_improving"]
    put_scored("a", 3, peak=10)
    assert rows()[0]["still_improving"]


@pytest.mark.parametrize(
    ("skills", "seeds", "said"),
    [
        ((2.5, 0.5), 3, "beyond the noise of both the seeds and the test images"),
        ((1.5, 1.52), 3, "within noise: the seeds cannot tell it from"),
        ((2.5, 0.5), 1, "unknown: one seed"),
    ],
)
def test_the_verdict(skills, seeds, said):
    for seed in range(seeds):
        put_scored("a", seed, skills[0]), put_scored("b", seed, skills[1])
    (ranking,) = Leaderboard.read(Path("runs"), methods=["b", "a"]).rankings
    finding, trust = verdict(ranking, {result: result.method for result in ranking.results})
    best = rows()[0]
    assert finding.startswith(f"{best['method']} has the best test AUC@1: {best['test_auc@1']:.1f}") and said in trust


def test_a_lead_that_only_this_test_set_gives_is_within_noise():
    put_scored("a", 0, 1.6, {"marks/trained": False}), put_scored("b", 0, 1.7, {"marks/trained": False})
    (ranking,) = board().rankings
    names = {result: result.method for result in ranking.results}
    assert "test images could undo it" in verdict(ranking, names)[1]
    for path in Path("runs").rglob("*.npz"):
        path.unlink()
    assert "The noise of the test images is unknown" in verdict(ranking, names)[1]


def test_confusions_are_pooled_over_seeds():
    seeds = [{"red": {"red": 3, OTHER: 1}, "blue": {"red": 2}}, {"red": {"blue": 4}, "blue": {"blue": 1, "red": 1}}]
    matrix = confusion.pooled(seeds)
    assert (matrix.names, matrix.percent.tolist()) == (["blue", "red"], [[25, 75, 0], [50, 37.5, 12.5]])
    assert confusion.pooled([seeds[0], None]) is None


def test_the_glossary_has_the_columns_and_signs_that_are_shown():
    put("a", 0, changes={"marks/heldout_names": True})

    def terms(*arguments):
        glossary = report(*arguments).partition("Columns and signs")[2].partition("<h3>Terms")[0]
        return re.findall("<dt>(.*?)</dt>", glossary)

    assert terms("--columns", "hm_exact,flops") == ["n", "Exact HM", "FLOPs", "†"]
    assert {cost.heading for cost in COSTS.values()} <= set(terms("--columns", ",".join(COSTS)))


def test_a_tie_has_no_winner():
    record = put("a", 0)
    put("b", 0, changes={"metrics": record["metrics"], "metrics/test/auc@1": record["metrics"]["test"]["auc@1"] + 1e-9})
    assert "b and a share the best test AUC@1" in report()


def test_errors_are_per_seed_and_a_lower_bound_is_explained():
    for seed, attr in enumerate(["red", "red", "blue"]):
        worst = [{"attr": attr, "obj": "cat", "seen": True, "images": 50, "accuracy": 10}]
        put("a", seed, changes={"details/worst_pairs": worst})
    page = report()
    assert "<td>50</td>\n<td>≥ 30</td><td>≥ 60%</td>" in page and "≥ marks a lower bound" in page


def test_two_rankings_are_explained_at_the_top():
    put("a", 0), put("b", 0, changes={"format": 3, "marks/reads_from_backbone": ["stage1"]})
    top = report().partition("<section")[0]
    assert "This report has 2 rankings" in top and "These methods read earlier stages" in top


def test_a_peak_at_nine_tenths_of_the_epochs_is_still_improving():
    for seed, peak in enumerate([9, 9, 9, 10, 9]):
        put_scored("late", seed, peak=peak), put_scored("early", seed, peak=peak - 1)
    assert {row["method"]: row["still_improving"] for row in rows()} == {"late": True, "early": False}


def test_a_long_legend_stays_on_the_canvas_and_off_the_data():
    for number in range(6):
        put_scored("a", 0, changes={f"settings/method/a_long_setting_{at}": f"value-{number}" for at in range(5)})
    ((ranking, series),) = plots.series_of(board(), Cards()).items()
    with plain_text():
        figure = figure_of([*plots.seen_unseen(ranking, series), *plots.learning(ranking, series)], columns=2)
        figure.draw_without_rendering()
    for cell in figure.subfigs:
        legend, plot = cell.legends[0].get_window_extent(), cell.axes[0].get_tightbbox()
        assert not legend.overlaps(plot) and cell.axes[0].bbox.height > figure.dpi
        for box in (legend, plot):
            assert cell.bbox.contains(box.x0, box.y0) and cell.bbox.contains(box.x1, box.y1)
