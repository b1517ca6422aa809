"""Writes numbers.tex, whose macros give the numbers for a paper's text. They use the same cells as the tables."""

import re
from collections.abc import Iterator, Mapping, Sequence

from czsl_bench.errors import UserError, printable
from czsl_bench.records.conditions import describe, differing
from czsl_bench.records.result_set import ResultSet, grouped
from czsl_bench.records.run_argument import BY_VAL
from czsl_bench.reporting.columns import Column, default_names, known_settings
from czsl_bench.reporting.layout.blocks import Entry
from czsl_bench.reporting.layout.cells import column_cells
from czsl_bench.reporting.layout.slots import SEEDS, Slot
from czsl_bench.reporting.markup.latex import cell_text
from czsl_bench.reporting.paper.board import PaperBoard
from czsl_bench.reporting.paper.macros import MACROS
from czsl_bench.reporting.paper.rows import Member, Row, SuiteResults, chosen_on_val
from czsl_bench.reporting.tables import Cell, Heading, Line, Style, Table

_USUAL_COLUMNS = ("auc", "hm", "seen", "unseen", "attr", "obj", "val_auc")
Key = tuple[str, str, str]  # a row, a dataset and a column


class Numbers:
    """Collects the numbers that the \\result macros can print, by row, dataset and column."""

    def __init__(self, suite: SuiteResults) -> None:
        self.suite = suite
        self.settings = known_settings(suite.results, ["all"])
        several = [
            name for name in suite.names if any(member.result.alternatives > 1 for member in suite.row(name).members)
        ]
        self.rows = dict.fromkeys([*suite.names, *(name + BY_VAL for name in several)])
        self.columns = dict.fromkeys(
            [*_USUAL_COLUMNS, *(key for each in suite.members for key in each.cell if key in self.settings)]
        )
        self.cells: dict[Key, Cell] = {}
        self.contradicted: set[Key] = set()  # the keys for which two sources quote different numbers

    def add_table(self, name: str, board: PaperBoard, table: Table, columns: Sequence[str], is_breakdown: bool) -> None:
        """Adds the table's rows and columns, and the cells that only this table has."""
        self.rows |= dict.fromkeys(row.name for row in board.rows)
        self.columns |= dict.fromkeys(columns)
        if is_breakdown:
            results = [result for result in board.results if result.records]
            for line in table.lines:
                for result, cell in zip(results, line.cells[1:], strict=True):
                    self._add((_line_name(board, result), name, line.name), cell)
            return
        ks = {ranking.dataset: ranking.run.k for ranking in board.rankings}
        for line in table.lines:
            row = _line_name(board, line.results[0]) if line.results else f"{line.method} (quoted)"
            for heading, cell in zip(table.headings, line.cells, strict=True):
                for dataset, column in self._own_keys(name, heading, line, ks):
                    self._add((row, dataset, column), cell)

    def _own_keys(self, table: str, heading: Heading, line: Line, ks: Mapping[str, int]) -> Iterator[tuple[str, str]]:
        dataset, _, key = heading.key.rpartition("/")
        if key == "mean_rank":
            yield f"{table}/mean", "rank"
        elif dataset == "mean" and dataset not in ks:
            yield f"{table}/mean", _short(key.removesuffix("@mixed"), min(ks.values()))
        elif dataset and not line.results:
            yield dataset, _short(key, ks[dataset])

    def _add(self, key: Key, cell: Cell) -> None:
        if self.cells.setdefault(key, cell).text != cell.text:
            self.contradicted.add(key)

    def _results(self) -> Iterator[tuple[str, str, ResultSet]]:
        """Yields each row name, dataset and experiment.

        A row with several experiments on a dataset means the best one on val, as in its table.
        """
        for row in map(self.suite.row, self.rows):
            for name, members in _subrows(row):
                trained = [member for member in members if not member.run.rescored]
                groups = grouped(trained, lambda member: member.run.dataset)
                groups |= grouped(members, lambda member: f"{member.run.dataset}/{member.result.world}")
                for dataset, own in groups.items():
                    if len({member.result.protocol_key for member in own}) == 1:
                        yield name, dataset, chosen_on_val(own).result

    def _cells_of(self, result: ResultSet) -> dict[str, Cell]:
        dataset, k = result.run.dataset, result.run.k
        usual = [_short(name, k) for name in default_names("paper", result.headline(), [result])]
        slots = {"n": SEEDS}
        for name in [*self.columns, *usual, _short(f"val_{result.headline().key()}", k)]:
            column = Column.named(name, k, self.settings)
            sources = {} if column.kind == "setting" else {dataset: (column.key, k)}
            slots[name] = Slot(column, Heading(column.key, name), sources)
        entry = Entry("", [], {dataset: result})
        return {name: column_cells([entry], slot, Style(), {})[0] for name, slot in slots.items()}

    def latex(self) -> str:
        """Returns the content of numbers.tex."""
        cells = {key: cell for key, cell in self.cells.items() if key not in self.contradicted}
        by_result = {result: self._cells_of(result) for result in self.suite.results}
        for row, dataset, result in self._results():
            cells |= {(row, dataset, column): cell for column, cell in by_result[result].items()}
        keys: dict[tuple[str, ...], Key] = {}
        lines = []
        for key, cell in cells.items():
            arguments = tuple(map(_argument, key))
            if keys.setdefault(arguments, key) != key:
                raise UserError(f"numbers.tex cannot tell {keys[arguments]} from {key}. Rename one of them.")
            std = "" if cell.std is None else f"{cell.std:.1f}"
            # Differences are those of the printed numbers, so that a reader can check them against the table.
            tenths = str(int(cell.text.replace(".", ""))) if re.fullmatch(r"\d+\.\d", cell.text) else ""
            lines.append(
                r"\czsl@define" + "".join(f"{{{part}}}" for part in (*arguments, cell_text(cell), std, tenths))
            )
        return "\n".join([r"\makeatletter", MACROS, *lines, r"\makeatother", ""])


def _subrows(row: Row) -> Iterator[tuple[str, list[Member]]]:
    """Yields the name and members of the row and, if the row is one variant with a grid, of each grid point."""
    yield row.name, row.members
    if not row.is_choice and len({member.run.variant for member in row.members}) == 1:
        for name, members in grouped(row.members, lambda member: _with_cell(row.name, member, row)).items():
            if name != row.name:
                yield name, members


def _with_cell(name: str, member: Member, row: Row) -> str:
    keys = differing([other.cell for other in row.members if other.run.variant == member.run.variant])
    return f"{name} ({', '.join(describe(key, member.cell[key]) for key in keys)})" if keys else name


def _line_name(board: PaperBoard, result: ResultSet) -> str:
    """Returns the first argument of \\result for a line of a table."""
    row, member = board.sources[result]
    if row.is_choice:
        return row.name
    name, variant = row.name, member.run.variant
    if variant and len({other.run.variant for other in row.members}) > 1:
        name = variant if variant in board.suite.names else f"{row.method} ({variant})"
    return _with_cell(name, member, row)


def _short(key: str, k: int) -> str:
    """Returns a metric's key as an author would write it in `columns`."""
    return key.removeprefix("test_").removesuffix(f"@{k}")


def _argument(name: str) -> str:
    """Replaces each character that TeX cannot take in an argument by a dash."""
    return re.sub(r"[%#{}\\^|]", "-", " ".join(printable(name).split()))
