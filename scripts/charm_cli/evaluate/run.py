"""Carries out ``charm-jax evaluate``."""

import math
import sys

import jax
import numpy as np
from charm_models.data import batches, corpus
from charm_models.model import loss
from charm_models.model.config import ModelConfig
from charm_models.model.weights import inventory
from charm_models.parallel.batch import check_batch
from charm_models.parallel.parallelism import Parallelism
from charm_models.training.layout_choice import choose_layout
from charm_models.training.loop import LoopConfig
from jax.sharding import Mesh

from charm_cli._base.errors import UsageError
from charm_cli._base.output import Row, print_json, print_table, say
from charm_cli.evaluate.command import LENGTH, EvaluateOptions
from charm_cli.runtime import corpora, devices, limits, models


def run(source: models.ModelSource, options: EvaluateOptions, mesh: Mesh) -> None:
    with models.loading():
        parallel = Parallelism(mesh, dtype=options.dtype or devices.usual_dtype(mesh))
        config, tokenizer = source.load_config(), source.load_tokenizer()
        size, scaling = options.batch or parallel.size("data"), options.rotary_scaling
        check_batch(parallel, size, 1)

        def for_length(length: int) -> ModelConfig:
            held = (
                limits.FLOAT32 * inventory.count_parameters(config)
                + limits.HALF * size * length * config.width
            )
            limits.check_memory(f"a batch of {size} x {length} tokens", held, mesh)
            return models.extended(config, length, options.rotary_base, scaling)

        if options.length:
            for_length(options.length)  # A mistake is told before the data is read.
        paths = options.data or []
        reading = corpora.reader_keywords(paths, options.field, options.format, options.token_dtype)
        data = corpus.load_corpus(
            paths, tokenizer, config.vocab_size, cache_dir=options.cache_dir, **reading
        )
        corpora.check_template_is_used(source.chat_template, data)
        length = options.length or models.default_length(
            config, scaling, LENGTH, data.longest_whole
        )
        config, data = for_length(length), data.pack(length)
        parallel, _ = choose_layout(
            config, parallel, LoopConfig(data, steps=1, batch=size, length=length)
        )
        model = source.load_model(config, parallel)
    corpora.describe("data", data, say)
    sums = np.zeros((2, loss.POSITION_BUCKETS))
    most = options.batches or sys.maxsize
    for batch in batches.evaluation_batches(data, parallel, size, length, most):
        sums += jax.device_get(loss.loss_by_position(model, batch))
    if not sums[1].any():
        raise UsageError("no token of these sequences counts in the loss; give more data")
    _print(sums, length, options.json)


def _print(sums: np.ndarray, length: int, as_json: bool) -> None:
    """A token's position is the number of tokens that it is predicted from."""
    ranges = {
        (2**n // 2 + 1, min(2**n, length)): _figures(total, count)
        for n, (total, count) in enumerate(sums.T)
        if count
    }
    whole = _figures(*sums.sum(1))
    if as_json:
        rows = [{"first": first, "last": last, **row} for (first, last), row in ranges.items()]
        print_json({**whole, "by_position": rows})
        return
    named = {f"{a:,} to {b:,}" if a < b else f"{a}": row for (a, b), row in ranges.items()}
    print_table(
        [
            {"position": name, **row, "loss": f"{row['loss']:.4f}"}
            for name, row in (named | {"all": whole}).items()
        ]
    )


def _figures(total: float, count: float) -> Row:
    mean = float(total / count)
    return {"tokens": int(count), "loss": mean, "perplexity": math.exp(min(mean, 700))}
