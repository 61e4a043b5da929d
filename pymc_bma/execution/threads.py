"""The one pool of threads."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Event, Lock

import joblib
from threadpoolctl import ThreadpoolController

from pymc_bma.core.errors import check_counts
from pymc_bma.engine.context import Context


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


ONE_BLAS_THREAD = _OneBlasThread()


def core_count(cores: int | None) -> int:
    """The option `cores`, checked. By default, all that this process may use."""
    if cores is None:
        return joblib.cpu_count()
    check_counts(cores=cores)
    return int(cores)


@contextmanager
def workers(cores: int | None) -> Iterator[Context]:
    """Threads that stop at their next step when the block is left, as on Ctrl-C.

    BLAS is held to one thread. Its own would compete with these, and change the rounding.
    """
    count, stopped = core_count(cores), Event()

    def stop_if_cancelled() -> None:
        if stopped.is_set():
            raise CancelledError

    with ONE_BLAS_THREAD, ThreadPoolExecutor(count) as pool:
        try:
            yield Context(pool.map if count > 1 else map, stop_if_cancelled)
        finally:
            stopped.set()
