"""The training loop: steps, evaluations and checkpoints, until done or told to stop."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

import jax
from jax import Array

from charm_models.data import batches
from charm_models.data.corpus import Corpus
from charm_models.model.gpt import GPT
from charm_models.model.loss import loss_total
from charm_models.parallel import processes
from charm_models.parallel.batch import Batch
from charm_models.parallel.parallelism import Parallelism
from charm_models.training import checkpoints
from charm_models.training.checkpoint_writer import Writer
from charm_models.training.step import State

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
Metrics = dict[str, float]


class NotFinite(ArithmeticError):
    """A step's loss, gradients or new weights were not finite. Nothing of it was saved."""


@dataclasses.dataclass(frozen=True)
class LoopConfig:
    """The data and the sizes of a run, and how often it evaluates and saves.

    Evaluations and checkpoints also come after the last step; with an interval of None, only then.
    """

    corpus: Corpus
    steps: int
    batch: int
    length: int
    seed: int = 0
    accumulate: int = 1
    held_out: Corpus | None = None
    eval_every: int | None = None
    eval_batches: int = 16
    checkpoint_every: int | None = None


def train(
    step: Callable[[State[Array], Batch[Array]], tuple[State[Array], dict[str, Array]]],
    state: State[Array],
    record: checkpoints.Record,
    parallel: Parallelism,
    loop: LoopConfig,
    writer: Writer | None,
    report: Callable[[Metrics], None],
) -> tuple[State[Array], int]:
    """Trains from the step and data position in ``record``.

    Returns the last state, and the number of the signal that stopped the run, or 0.
    """
    config, stop = record.config, 0
    source = batches.training_batches(
        loop.corpus, parallel, loop.batch, loop.length, loop.seed, record.position
    )
    saving = contextlib.closing(writer) if writer else contextlib.nullcontext()
    with _deferred_signals() as received, saving, contextlib.closing(source):
        batch = next(source)
        while record.step < loop.steps and not stop:
            started = time.perf_counter()
            state, pending = step(state, batch)
            batch = next(source)
            values = {name: float(value) for name, value in jax.device_get(pending).items()}
            rate = loop.batch * loop.length / (time.perf_counter() - started)
            record = dataclasses.replace(
                record, step=record.step + 1, position=record.position + loop.batch
            )
            _check_finite(values, record.step)
            metrics = {
                "step": record.step,
                "loss": values.pop("loss"),
                **values,
                "tokens_per_second": rate,
                "flops_per_second": rate * config.flops_per_token(loop.length),
            }
            # Every process must stop at the same step, whichever of them was told to.
            stop = processes.all_max(received[0] if received else 0)
            if loop.held_out and not stop and _due(record.step, loop.eval_every, loop):
                metrics["eval_loss"] = evaluate(state.model, loop)
            report(metrics)
            if writer:
                writer.check()
            if writer and (stop or _due(record.step, loop.checkpoint_every, loop)):
                writer.save(record, state.stored_trees())
    return state, stop


def evaluate(model: GPT, loop: LoopConfig) -> float:
    """The mean loss of the first ``eval_batches`` batches' worth of held-out sequences."""
    assert loop.held_out is not None
    size, most = loop.batch // loop.accumulate, loop.eval_batches * loop.accumulate
    parallel, total, targets = model.parallel, 0.0, 0.0
    for batch in batches.evaluation_batches(loop.held_out, parallel, size, loop.length, most):
        value, count = loss_total(model, batch)
        total, targets = total + float(value), targets + float(count)
    return total / max(targets, 1)


def _due(step: int, every: int | None, loop: LoopConfig) -> bool:
    return step == loop.steps or (every is not None and step % every == 0)


def _check_finite(values: Metrics, step: int) -> None:
    for name in ("loss", "gradient_norm", "weight_norm"):
        if not math.isfinite(values[name]):
            raise NotFinite(f"the {name.replace('_', ' ')} is {values[name]} at step {step}")


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes SIGINT and SIGTERM for the loop to act on. A second Ctrl-C ends the process at once."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
