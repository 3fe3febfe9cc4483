"""Reduces the errors of Orbax and TensorStore to one line, and silences their repeats."""

import contextlib
import functools
import logging
import re
import sys
import traceback
from collections.abc import Iterator

LOGGERS = ("absl", "asyncio")
TENSORSTORE_STATUS = re.compile(r"[A-Z_]+: ")


@contextlib.contextmanager
def without_tracebacks() -> Iterator[None]:
    """Hides the errors that Orbax's threads log. The `Writer` gets the same failure, and reports
    it.
    """

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, LOGGERS):
            logger.addFilter(is_news)
            stack.callback(logger.removeFilter, is_news)
        yield


@functools.cache
def ignore_late_answers() -> None:
    """After one array fails, the others' work goes on with no one waiting for it.

    TensorStore answers to an event loop that is gone, Orbax's threads log their errors, and
    asyncio logs those of its tasks when they are collected. That can be as late as the process's
    exit, so this is never undone.
    """
    for logger in map(logging.getLogger, LOGGERS):
        logger.addFilter(lambda record: not _is_late_answer(record))
    usual = sys.unraisablehook

    def hook(failure: "sys.UnraisableHookArgs") -> None:
        if failure.object is not None or str(failure.exc_value) != "Event loop is closed":
            usual(failure)

    sys.unraisablehook = hook


def _is_late_answer(record: logging.LogRecord) -> bool:
    if record.name == "absl":
        return "_SignalingThread.run() raised" in str(record.msg)
    _, error, trace = record.exc_info or (None, None, None)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
    return "never retrieved" in str(record.msg) and (
        any(module.startswith("orbax.") for module in modules)
        or bool(TENSORSTORE_STATUS.match(str(error)))
    )


def reason(error: object) -> str:
    """The cause in an error's message. TensorStore's run to pages, with the cause deep inside."""
    cause = re.search(r"No space left on device|Disk quota exceeded|File too large", str(error))
    return cause[0] if cause else re.split(r"\n|\. ", str(error))[0][:200]
