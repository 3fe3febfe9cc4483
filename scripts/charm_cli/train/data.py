"""The data of ``charm-jax train``: its options checked, its files read, and what to say of it."""

import datetime
import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from charm_models.data import files, summary
from charm_models.data.corpus import Corpus, load_corpus
from charm_models.tokenizer.tokenizer import Tokenizer
from charm_models.training.loop import LoopConfig

from charm_cli._base.errors import UsageError
from charm_cli._base.flags import flag_name
from charm_cli._base.output import Row
from charm_cli.runtime import corpora
from charm_cli.train import outputs, report
from charm_cli.train.options import TrainOptions


def load(
    options: TrainOptions, tokenizer: Tokenizer, vocab_size: int, date: datetime.date
) -> tuple[Corpus, Corpus | None]:
    """The training corpus, and the held-out one if there is any."""
    sources = [*(options.data or []), *(options.eval_data or [])]
    _check_apart(options, sources)
    reading = corpora.reader_keywords(sources, options.field, options.format, options.token_dtype)

    def read(paths: Sequence[Path]) -> Corpus:
        return load_corpus(
            paths, tokenizer, vocab_size, cache_dir=options.cache_dir, date=date, **reading
        )

    training = read(options.data or [])
    held_out = read(options.eval_data) if options.eval_data else None
    if held_out:
        trained = set(map(files.identity, training.sources))
        for path in (path for path in held_out.sources if files.identity(path) in trained):
            held_out.diagnostics.warn("is in --data too, so it is not held out", path)
    corpora.check_template_is_used(options.chat_template, training, held_out)
    return training.split(options.holdout) if options.holdout else (training, held_out)


def describe(loop: LoopConfig) -> None:
    for name, corpus in {"data": loop.corpus, "held out": loop.held_out}.items():
        if corpus:
            corpora.describe(name, corpus, report.say)


def facts(corpus: Corpus) -> Row:
    stats = corpus.stats
    return {
        "files": len(corpus.sources),
        "documents": stats.documents,
        "counted_tokens": stats.counted,
        "padding_tokens": stats.padding,
        **{f"{name}_document": size for name, size in summary.lengths(corpus).items()},
    }


def _check_apart(options: TrainOptions, sources: Sequence[Path]) -> None:
    for name, output in outputs.local(options).items():
        for source in sources:
            depth = len((pattern := source.expanduser().resolve()).parts)
            begins = output if "**" in source.parts else Path(*output.parts[:depth])
            matches = fnmatch.fnmatchcase(str(begins), str(pattern).replace(f"**{os.sep}", "*"))
            if output.is_relative_to(pattern) or (matches and not pattern.exists()):
                raise UsageError(
                    f"{flag_name(name)} {getattr(options, name)} would become part of {source};"
                    " put it elsewhere"
                )
