"""Tells the user, once for each cause, that a GPU call is slower than it could be."""

import sys
import warnings
from types import FrameType

# Their frames lie between a user's line and the warning.
_OURS = {"charm_jax", "cais_jax", "charm_models"}
_LIBRARIES = _OURS | {"jax", "jaxlib", "flax", "contextlib", "functools"}

_told: set[str] = set()


class PerformanceWarning(UserWarning):
    """A GPU call gives the right result by a slow path. The message has the cause and the fix."""


def warn(message: str, cause: str | None = None) -> None:
    """Gives a `PerformanceWarning` at the user's own line, unless one was given for this cause.

    The cause is by default the message. Pass one where the message holds sizes that vary.
    """
    cause = cause or message
    if cause in _told:
        return
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PerformanceWarning, stacklevel=level)
    _told.add(cause)  # Afterwards, so that a filter that makes it an error raises every time.
