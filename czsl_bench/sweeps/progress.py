"""Shows progress on standard error: as bars in a terminal, and as plain lines elsewhere."""

import os
import time
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from czsl_bench.console import messages, say
from czsl_bench.errors import format_size, printable
from czsl_bench.records.seed_folder import SeedProgress

_SECONDS_BETWEEN_LINES = 15


def _time_left(seconds: float | None) -> str:
    return "" if seconds is None else f", {str(timedelta(seconds=round(seconds))).removeprefix('0:')} left"


class ProgressDisplay:
    """Shows one bar or line for each task. A task is identified by its title."""

    def __init__(self) -> None:
        title = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=30))
        state = TextColumn("{task.fields[state]}", markup=False, table_column=Column(no_wrap=True))
        # A notebook's kernel tells its commands that they have a terminal, but a cell cannot redraw lines.
        in_notebook = "JPY_PARENT_PID" in os.environ
        self.live = messages.is_terminal and not messages.is_dumb_terminal and not in_notebook
        self.bars = Progress(
            title, BarColumn(None), state, console=messages, transient=True, refresh_per_second=4, redirect_stdout=False
        )
        self.tasks: dict[str, TaskID] = {}
        self.started: dict[str, float] = {}
        self.last_line: dict[str, tuple[float, str]] = {}

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bars()

    def _stop_bars(self) -> None:
        if self.bars.live.is_started:
            self.bars.stop()

    def _show(self, title: str, done: int, total: int, state: str) -> None:
        if self.live:
            if title not in self.tasks:
                self.bars.start()
                self.tasks[title] = self.bars.add_task(printable(title), state=state)
            self.bars.update(self.tasks[title], completed=done, total=total or None, state=state)
        elif done:
            when, said = self.last_line.get(title, (-_SECONDS_BETWEEN_LINES, ""))
            if state != said and time.monotonic() - when >= _SECONDS_BETWEEN_LINES:
                self.last_line[title] = time.monotonic(), state
                say(f"{title}: {state}")

    def _counted(self, title: str, done: int, total: int, state: str) -> None:
        spent = time.monotonic() - self.started.setdefault(title, time.monotonic())
        if total and done == total:
            self.ended(title, state)
        else:
            self._show(
                title, done, total, state + _time_left(spent * (total - done) / done if done and total else None)
            )

    def bank(self, title: str, done: int, total: int) -> None:
        """Shows how many views of a feature bank are finished."""
        self._counted(f"Bank for {title}", done, total, f"{done:,} of {total:,} views")

    def download(self, title: str, done: int, total: int) -> None:
        """Shows how many bytes have been downloaded. `total` is 0 if the size is unknown."""
        self._counted(title, done, total, format_size(done) + (f" of {format_size(total)}" if total else ""))

    def seed(self, title: str, progress: SeedProgress) -> None:
        """Shows a seed's epoch, loss and val AUC."""
        loss = "" if progress.loss is None else f", loss {progress.loss:.3g}"
        auc = "" if progress.val_auc is None else f", val AUC {progress.val_auc:.1f}"
        state = f"epoch {progress.epoch}/{progress.epochs}{loss}{auc}{_time_left(progress.seconds_left)}"
        self._show(title, progress.epoch, progress.epochs, state)

    def ended(self, title: str, message: str) -> None:
        """Replaces a task's bar with a final message."""
        if title in self.tasks:
            self.bars.remove_task(self.tasks.pop(title))
        if not self.tasks:
            self._stop_bars()
        if self.last_line.get(title, (0, ""))[1] != message:
            self.last_line[title] = 0, message
            say(f"{title}: {message}")
