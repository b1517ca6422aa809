"""Builds all files of a paper in memory, so that an error in one table leaves the existing files unchanged."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from czsl_bench.config.settings import Paths
from czsl_bench.errors import UserError
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.paper.author_text import AuthorText
from czsl_bench.reporting.paper.bibliography import bibliography
from czsl_bench.reporting.paper.board import PaperBoard, require_known_names
from czsl_bench.reporting.paper.floats import Writer, figure_float, table_float
from czsl_bench.reporting.paper.numbers import Numbers
from czsl_bench.reporting.paper.rows import SuiteResults
from czsl_bench.reporting.paper.setup_paragraph import setup_sentences
from czsl_bench.reporting.paper.suite_tables import paper_table
from czsl_bench.reporting.quotes import chosen_quotes
from czsl_bench.sweeps.suite_file import Exhibit, PaperPlot, PaperTable

if TYPE_CHECKING:
    from czsl_bench.records.kept_source import Accepts


class Paper:
    """Builds the tables, plots, numbers and bibliography that a suite describes."""

    def __init__(self, results: SuiteResults, paths: Paths, accepts: "Accepts") -> None:
        self.results = results
        self.file = results.suite.file
        self.paths = paths
        self.accepts = accepts
        self.cards = Cards()
        self.author = AuthorText()
        self.numbers = Numbers(results)
        self.methods = dict.fromkeys(results.methods)  # for the bibliography; tables add their quoted methods

    def files(self) -> dict[str, str | bytes]:
        """Returns the content of each file, by file name."""
        self._require_usable_names()
        files: dict[str, str | bytes] = {}
        for name, table in self.file.tables.items():
            with self._naming_section(f"tables.{name}"):
                files[f"{name}.tex"] = self._table(name, table)
        for name, plot in self.file.plots.items():
            with self._naming_section(f"plots.{name}"):
                files[f"{name}.pdf"], files[f"{name}.tex"] = self._plot(name, plot)
        everything = PaperBoard(self.results, Exhibit(), self._names(Exhibit()), self.cards)
        return files | {
            "numbers.tex": self.numbers.latex(),
            "setup.tex": "".join(f"{self.author.as_latex(sentence)}\n" for sentence in setup_sentences(everything)),
            "methods.bib": bibliography(map(self.cards.method_card, self.methods)),
        }

    def _table(self, name: str, options: PaperTable) -> str:
        board = PaperBoard(self.results, options, self._names(options), self.cards)
        table = paper_table(board, options, self.author)
        self.numbers.add_table(name, board, table, options.columns, is_breakdown=bool(options.by))
        if not options.by:
            self.methods |= dict.fromkeys(line.method for line in table.lines)
        return table_float(name, options, table, self._writer(board))

    def _plot(self, name: str, options: PaperPlot) -> tuple[bytes, str]:
        from czsl_bench.reporting.paper.suite_plots import PlotBoard, paper_plot  # matplotlib is slow to import

        board = PlotBoard(self.results, options, self._names(options), self.cards)
        picture = paper_plot(board, options, self.author, self.paths, self.accepts)
        datasets = dict.fromkeys(board.dataset_title(ranking.dataset) for ranking in board.rankings)
        return picture, figure_float(name, options, f"{', '.join(datasets)}.", board.notes(), self._writer(board))

    def _writer(self, board: PaperBoard) -> Writer:
        return lambda text: self.author.as_latex(board.without_ids(text))

    def _names(self, exhibit: Exhibit) -> dict[str, str]:
        return self.author.placeholders(self.file.names | exhibit.names)

    def _require_usable_names(self) -> None:
        quoted: set[str] = set()
        for name, table in self.file.tables.items():
            with self._naming_section(f"tables.{name}"):
                quoted.update(text for quote in chosen_quotes(table.quote) for text in (quote.method, quote.title))
        with self._naming_section("names"):
            require_known_names(self.file.names, self.results, quoted)
        taken = {"numbers", "setup"}
        for kind, exhibits in (("tables", self.file.tables), ("plots", self.file.plots)):
            for name, exhibit in exhibits.items():
                with self._naming_section(f"{kind}.{name}"):
                    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
                        raise UserError("Its name becomes a file's name, so use only letters, digits, - and _.")
                    if name.lower() in taken:
                        raise UserError(f"Another of the paper's files is already called {name}.tex. Rename this one.")
                    taken.add(name.lower())
                    require_known_names(exhibit.names, self.results, quoted)

    @contextmanager
    def _naming_section(self, section: str) -> Iterator[None]:
        """Adds the suite's path and the section's name to any UserError."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.results.suite.path}, [{section}]: {error}") from None
