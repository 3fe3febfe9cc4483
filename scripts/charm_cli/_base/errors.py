"""Tells a user's mistake, which gets one line, from a bug, which keeps its traceback."""

import contextlib
import dis
import traceback
from collections.abc import Iterator

OWN_PACKAGES = ("charm_jax", "cais_jax", "charm_models", "charm_cli")


class UsageError(Exception):
    """The user's to fix. The command prints it as one line and exits with status 2."""


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Treats the libraries' refusals, and file errors, as the user's mistakes. Bugs pass through.

    The libraries refuse bad input with a plain ``ValueError``, as JAX does, and often while JAX
    traces. So a refusal is known by where it began: at a ``raise`` statement in this project.
    Those are the errors that a class of the project's own would mark, and no new check can forget
    to use it. Whatever any other package raises is a bug, since it sees only checked input; code
    that hands a parser a user's file catches what the parser raises, and names the file.
    """
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"{error.filename}: {error.strerror}; check the path" if error.filename else str(error)
        ) from error
    except ValueError as error:
        # Only a user's text can be in the wrong encoding.
        if not (isinstance(error, UnicodeError) or _is_refusal(error)):
            raise
        raise UsageError(str(error)) from error


def _is_refusal(error: ValueError) -> bool:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    # JAX hides its frames, and C has none, so their errors also end at a line of the project's.
    return package in OWN_PACKAGES and any(
        step.opname == "RAISE_VARARGS" and step.positions and step.positions.lineno == line
        for step in dis.get_instructions(frame.f_code)
    )
