"""Running the engine on this machine's cores or on an executor, with a progress bar."""

from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from threading import Event, Lock
from time import monotonic

import cloudpickle
import joblib
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from threadpoolctl import ThreadpoolController

from pymc_bma.engine import Estimate
from pymc_bma.engine.context import Context

type Job = Callable[..., Estimate]
"""Takes a `context`."""

type Report = Callable[[str, float], None]
"""Hears what is being worked on, and how many models are finished."""

type Results = Generator[tuple[str, Callable[[], Estimate]]]
"""Each job's name, and a function that gives its result."""


class _OneBlasThread:
    """The limit is the whole process's, so it holds until the last of concurrent fits ends."""

    def __init__(self) -> None:
        self._controller, self._limit = cache(ThreadpoolController), ExitStack()
        self._lock, self._users = Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(self._controller().limit(limits=1, user_api="blas"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


_ONE_BLAS_THREAD = _OneBlasThread()


@contextmanager
def workers(cores: int | None) -> Iterator[Context]:
    """Threads that stop at their next step when the block is left, as on Ctrl-C.

    BLAS is held to one thread. Its own would compete with these, and change the rounding.
    """
    count, stopped = cores or joblib.cpu_count(), Event()

    def stop_if_cancelled() -> None:
        if stopped.is_set():
            raise CancelledError

    with _ONE_BLAS_THREAD, ThreadPoolExecutor(count) as pool:
        try:
            yield Context(pool.map if count > 1 else map, stop_if_cancelled)
        finally:
            stopped.set()


@contextmanager
def progress(total: int, *, shown: bool) -> Iterator[Report]:
    """A bar on standard error, or in a notebook's output."""
    if not shown:
        yield lambda *_: None
        return
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=4)
    task = bar.add_task("Checking", total=total)
    with (_in_notebook if bar.console.is_jupyter else _in_terminal)(bar) as redraw:

        def report(what: str, done: float) -> None:
            text = what if what.isprintable() else repr(what)
            bar.update(task, description=escape(text), completed=done)
            redraw()

        yield report


@contextmanager
def _in_terminal(bar: Progress) -> Iterator[Callable[[], None]]:
    with bar:
        yield lambda: None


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


def run_here(jobs: Mapping[str, Job], context: Context, report: Report) -> Results:
    """The jobs in order, each on all the threads."""
    for done, (name, job) in enumerate(jobs.items()):

        def of_job(stage: str, fraction: float, name: str = name, done: int = done) -> None:
            report(f"{name}: {stage}", done + fraction)

        yield name, partial(job, context=replace(context, report=of_job))
        report(name, done + 1)


def run_on(
    executor: Executor, jobs: Mapping[str, Job], cores: int | None, report: Report
) -> Results:
    """The jobs in the order of finishing, each on one core by default."""
    # Jobs hold closures and users' own operations, which plain pickle cannot carry.
    futures = {
        executor.submit(_run_pickled, cloudpickle.dumps(job), cores or 1): name
        for name, job in jobs.items()
    }
    try:
        for done, future in enumerate(as_completed(futures), 1):
            yield futures[future], future.result
            report(futures[future], done)
    finally:
        for future in futures:
            future.cancel()


def _run_pickled(job: bytes, cores: int) -> Estimate:
    with workers(cores) as context:
        return cloudpickle.loads(job)(context=context)
