"""Threads for work that releases the interpreter lock: decoding, inference, encoding."""

import contextlib
import ctypes
import gc
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_after_fork: list[weakref.WeakMethod[Callable[[], None]]] = []


def cores() -> int:
    """The cores that this process should use. OMP_NUM_THREADS lowers it, as it does for torch."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available, int(asked))) if asked.isdigit() else available


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int, prefetch: int = 1) -> Iterator[R]:
    """A lazy `map` on threads. It runs `workers + prefetch` items ahead, so memory stays constant."""
    if workers < 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers + prefetch:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class BackgroundQueue:
    """Runs jobs in order on one thread, or immediately unless `enabled`. Leaving its context waits for all of them.

    A job's error cancels the queued ones, and is raised by a later `submit`, or when the context is left.
    """

    def __init__(self, enabled: bool, max_pending: int = 2) -> None:
        self._executor = ThreadPoolExecutor(1) if enabled else None
        self._max_pending = max_pending
        self._pending: deque[Future[None]] = deque()

    def submit(self, job: Callable[[], None]) -> None:
        if self._executor is None:
            return job()
        while self._pending and (self._pending[0].done() or len(self._pending) >= self._max_pending):
            self._pending.popleft().result()
        previous = self._pending[-1] if self._pending else None

        def run_unless_previous_failed() -> None:
            if previous:
                previous.result()
            job()

        self._pending.append(self._executor.submit(run_unless_previous_failed))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        while self._pending:
            self._pending.popleft().result()


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For large imports, which make many objects and no garbage, so that looking for it only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Let glibc reuse large blocks. By default it returns each one, and every image pays for page faults."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3  # option numbers from malloc.h
        libc.mallopt(mmap_threshold, 1 << 28)
        libc.mallopt(trim_threshold, 1 << 30)


def call_in_forked_child(method: Callable[[], None]) -> None:
    """Have a bound method called in any child that is forked while its object lives."""
    _after_fork.append(weakref.WeakMethod(method, _after_fork.remove))


def abandon(value: object) -> None:
    """Never free `value`, not even at exit. In a forked child, a thread pool would wait for threads that are gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _in_forked_child() -> None:
    for reference in list(_after_fork):
        if method := reference():
            method()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
