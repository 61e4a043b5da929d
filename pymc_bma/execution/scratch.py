"""Notice workers that write to one scratch file.

If the file is in use for a small part of each call, few values go wrong, and an audit of a sample
may meet none of them. Python reports each file that it opens, which shows the cause itself.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

WATCHED_TASKS = 64
"""A scratch file is written in every call, so the first tasks show it."""

REPEATS = 4
"""A file that fewer tasks write, such as a cache, is no scratch file."""


@cache
def written() -> set[str]:
    """The files that this process overwrites from now on. The hook stays, so only for workers."""
    paths: set[str] = set()

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(args[0], int):
            return
        # Appending to a log is safe, and so is creating a file that must not exist yet.
        if args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & (os.O_APPEND | os.O_EXCL):
            path = os.path.abspath(os.fsdecode(args[0]))
            if os.path.isfile(path) or not os.path.exists(path):
                paths.add(path)

    sys.addaudithook(hook)
    return paths


class Writers:
    """Which processes have written each file."""

    def __init__(self) -> None:
        self._processes: dict[str, list[int]] = defaultdict(list)
        self._tasks = 0

    def clash(self, process: int, paths: Iterable[str]) -> bool:
        """Note what one task wrote, and say whether several processes keep writing one file."""
        self._tasks += 1
        lists = [self._processes[path] for path in paths] if self._tasks <= WATCHED_TASKS else []
        for processes in lists:
            processes.append(process)
        return any(len(found) >= REPEATS and len(set(found)) > 1 for found in lists)
