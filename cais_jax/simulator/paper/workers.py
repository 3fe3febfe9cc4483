"""Rows of a study, computed on several cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from cais_jax.simulator.machine import RunResult
from cais_jax.simulator.problem import Problem
from cais_jax.simulator.run import run_problem
from charm_jax._base.checks import whole_number

MAX_WORKERS = 64
# Each worker imports JAX, and past this many the longest run is the limit.
MAX_DEFAULT_WORKERS = 8

Row = TypeVar("Row")


class Workers:
    """Computes each row in a thread, which hands its simulations to a pool of processes.

    A simulation that several rows need runs once.
    """

    def __init__(self, count: int | None = None) -> None:
        if count is None:
            count = min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)
        self.count = whole_number("workers", count, 1, MAX_WORKERS)
        self._pool: ProcessPoolExecutor | None = None
        self._outcomes: dict[tuple[str, Problem], Future[RunResult]] = {}
        self._lock = threading.Lock()

    def run(self, system: str, problem: Problem) -> RunResult:
        if self._pool is None:
            return run_problem(system, problem)
        with self._lock:
            if (system, problem) not in self._outcomes:
                self._outcomes[system, problem] = self._pool.submit(run_problem, system, problem)
        return self._outcomes[system, problem].result()

    def compute(self, rows: Sequence[Callable[[], Row]]) -> Generator[Row, None, None]:
        """Yields the rows in order, each as soon as it is ready."""
        if self.count == 1:
            yield from (row() for row in rows)
            return
        # A fork would copy JAX's threads' locks. Ctrl-C is the parent's to handle.
        context, deaf = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_IGN)
        self._pool = pool = ProcessPoolExecutor(self.count, context, signal.signal, deaf)
        # Some rows always wait for another's problem, so there are more of them than processes.
        threads = ThreadPoolExecutor(4 * self.count)
        try:
            yield from threads.map(lambda row: row(), rows)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            pool.shutdown(cancel_futures=True)
            threads.shutdown()
            self._pool, self._outcomes = None, {}
