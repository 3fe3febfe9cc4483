"""The flags that say how to read data, and what a command says of the data that it has read."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from charm_cli._base.errors import UsageError
from charm_cli._base.flags import choice, flag_name

if TYPE_CHECKING:
    from charm_models.data.corpus import Corpus

FIELD = "A field, PROMPT,COMPLETION or INSTRUCTION,INPUT,ANSWER. Default: by the record's names."
FORMAT = "text, json, csv, parquet, arrow, npy or tokens. Default: each file's own."
TOKEN_DTYPE = "Of raw token files, such as uint16."


def reader_keywords(
    sources: Sequence[Path], field: str | None, format: str | None, token_dtype: str | None
) -> dict[str, Any]:
    """The flags as keywords for ``load_corpus``. Refuses a flag that applies to no file."""
    from charm_models.data import arrays, files, readers
    from charm_models.data.documents import Diagnostics, ReadOptions

    given = ReadOptions(
        field,
        format and choice("--format", format, readers.FORMATS),
        token_dtype and choice("--token-dtype", token_dtype, arrays.TOKEN_DTYPES),
    )
    for name, formats, what in [
        ("field", readers.RECORD_FORMATS, "JSON Lines or a table"),
        ("token_dtype", ["tokens"], "a file of raw tokens"),
    ]:
        paths = files.find_files(sources, Diagnostics()) if getattr(given, name) else []
        # A pipe can be read only once.
        uses = (not p.is_file() or readers.format_of(p, given) in formats for p in paths)
        if paths and not any(uses):
            raise UsageError(
                f"{flag_name(name)} does nothing without {what}; give --format, or drop it"
            )
    return vars(given)


def check_template_is_used(path: Path | None, *read: "Corpus | None") -> None:
    if path and not any(corpus and "conversations" in corpus.diagnostics.kinds for corpus in read):
        raise UsageError(
            "--chat-template does nothing without conversations; give some, or drop it"
        )


def describe(name: str, corpus: "Corpus", say: Callable[[str], None]) -> None:
    from charm_models.data import summary

    say(f"{name}: {summary.describe(corpus)}")
    for line in corpus.diagnostics.lines():
        say(f"warning: {line}")
