"""A progress bar for terminals and notebooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

type Report = Callable[[str, float], None]
"""Hears what is being worked on, and how many models are finished."""


@contextmanager
def progress(total: int | None, *, shown: bool) -> Iterator[Report]:
    """A bar on standard error, or in a notebook's output."""
    if not shown:
        yield lambda *_: None
        return
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=4)
    task = bar.add_task("Checking", total=total)
    with _in_notebook(bar) if bar.console.is_jupyter else bar as redraw:

        def report(what: str, done: float) -> None:
            text = what if what.isprintable() else repr(what)
            bar.update(task, description=escape(text), completed=done)
            if callable(redraw):  # A terminal's bar redraws itself.
                redraw()

        yield report
        bar.update(task, description="Done")


@contextmanager
def _in_notebook(bar: Progress) -> Iterator[Callable[[], None]]:
    """Rich's own live display needs widgets, which a saved notebook loses."""
    from IPython.display import display

    output, drawn = display(bar.make_tasks_table(bar.tasks), display_id=True), monotonic()

    def redraw() -> None:
        nonlocal drawn
        if monotonic() > drawn + 0.25:
            drawn = monotonic()
            output.update(bar.make_tasks_table(bar.tasks))

    try:
        yield redraw
    finally:
        output.update(bar.make_tasks_table(bar.tasks))
