"""``--document-lengths``: the lengths of the documents that are packed into each sequence."""

import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from charm_cli._base.errors import UsageError, usage_errors

if TYPE_CHECKING:
    import numpy as np

FLAG, LOG_NORMAL = "--document-lengths", "lognormal:"
FORMS = "lengths such as 500,8000, a file of them, or lognormal:MEDIAN,SIGMA"
DocumentLengths = Annotated[str | None, typer.Option(help=f"Packed documents: {FORMS}.")]


def read(text: str | None) -> "np.ndarray | None":
    """The lengths that the flag lists, names a file of, or draws from a log-normal distribution."""
    import numpy as np

    if text is None:
        return None
    if text.startswith(LOG_NORMAL):
        return _log_normal(text)
    is_file = os.path.isfile(text)
    lengths = []
    for number, line in enumerate(_lines(Path(text)) if is_file else [text], 1):
        for word in re.findall(r'[^\s,;"]+', line):
            if not word.isdecimal() or len(word) > 18 or int(word) < 1:
                raise UsageError(
                    f"{text}, line {number}: {word[:20]!r} is no length; give whole numbers from 1"
                    if is_file
                    else f"{FLAG} {text} is no file and no list; give {FORMS}"
                )
            lengths.append(int(word))
    if not lengths:
        raise UsageError(f"{FLAG} {text} is empty; give {FORMS}")
    return np.array(lengths)


def _lines(path: Path) -> list[str]:
    from charm_models.data.readers import read_text

    with usage_errors():
        return read_text(path).rstrip("\x1a").splitlines()


def _log_normal(text: str) -> "np.ndarray":
    from charm_jax.planner.documents import log_normal

    try:
        median, sigma = map(float, text.removeprefix(LOG_NORMAL).split(","))
    except ValueError:
        median = sigma = math.nan
    if not (1 <= median < math.inf and 0 <= sigma < math.inf):
        raise UsageError(f"{FLAG} {text}: give a median from 1 and a sigma, as lognormal:1000,1.4")
    return log_normal(median, sigma)
