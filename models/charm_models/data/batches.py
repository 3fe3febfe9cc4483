"""From a corpus to batches on the mesh.

Targets, positions and segments are worked out in natural order, on the host, and only then put in
the layout. Sequence n of a run depends on the corpus, the length and the seed alone.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable, Generator

import jax
import numpy as np

import charm_jax
from charm_models.data.corpus import Corpus
from charm_models.parallel.batch import NO_TARGET, Batch, abstract_batch
from charm_models.parallel.parallelism import Parallelism

Example = Batch[np.ndarray]  # One sequence on the host, in natural order.
Shapes = Batch[jax.ShapeDtypeStruct]
Batches = Generator[Batch[jax.Array], None, None]


def example(
    tokens: np.ndarray, starts: np.ndarray, length: int, counted: np.ndarray | None = None
) -> Example:
    """One sequence, padded to ``length``. The last token given is only a target."""
    counted = ~starts if counted is None else counted
    count = len(tokens) - 1
    slots = np.arange(count)
    segments = np.cumsum(starts[:-1])

    def padded(values: np.ndarray, fill: int) -> np.ndarray:
        return np.pad(values.astype(np.int32), (0, length - count), constant_values=fill)

    return Batch(
        padded(tokens[:-1], 0),
        padded(np.where(counted[1:], tokens[1:], NO_TARGET), NO_TARGET),
        padded(slots - np.maximum.accumulate(np.where(starts[:-1], slots, 0)), 0),
        padded(segments, segments[-1] + 1),
    )


@dataclasses.dataclass(frozen=True)
class Sequences:
    """A corpus cut into consecutive sequences, as a Grain source. Past its end they are blank."""

    corpus: Corpus
    length: int
    padded_length: int

    def __len__(self) -> int:
        return self.corpus.sequences(self.length)

    def __getitem__(self, index: int) -> Example:
        if index >= len(self):
            return example(np.zeros(2, np.int32), np.ones(2, bool), self.padded_length)
        span = index * self.length, self.length + 1
        return example(*self.corpus.read(*span), self.padded_length, self.corpus.counted(*span))


def has_grain() -> bool:
    """Whether Grain is installed. It is a dependency, but accelerators' images often lack it."""
    return importlib.util.find_spec("grain") is not None


def training_batches(
    corpus: Corpus, parallel: Parallelism, size: int, length: int, seed: int, position: int = 0
) -> Batches:
    """Batches without end from sequence ``position`` on, shuffled anew in each epoch."""
    source = Sequences(corpus.pack(length), length, parallel.padded_length(length))
    starts = range(position, sys.maxsize - size, size)
    return _batches(_shuffled(source, seed), starts, source, parallel)


def evaluation_batches(
    corpus: Corpus, parallel: Parallelism, size: int, length: int, max_batches: int
) -> Batches:
    """The corpus once, in order, or its first ``max_batches`` batches."""
    source = Sequences(corpus.pack(length), length, parallel.padded_length(length))
    starts = range(0, min(len(source), max_batches * size), size)
    return _batches(source.__getitem__, starts, source, parallel)


def _shuffled(source: Sequences, seed: int) -> Callable[[int], Example]:
    """A function from n to the nth sequence of a run, with a new shuffle in each epoch."""
    if has_grain():
        import grain

        return grain.MapDataset.source(source).shuffle(seed).repeat().__getitem__

    @functools.lru_cache(1)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(source))

    return lambda n: source[int(order(n // len(source))[n % len(source)])]


def _batches(
    sequence: Callable[[int], Example], starts: range, source: Sequences, parallel: Parallelism
) -> Batches:
    shapes = abstract_batch(parallel, starts.step, source.length, source.corpus.packed)
    mine = _local_rows(shapes.tokens)

    def load(step: int) -> dict[int, Example]:
        return {row: sequence(starts[step] + row) for row in mine}

    with contextlib.closing(_read_ahead(load, len(starts))) as loaded:
        for rows in loaded:
            yield to_devices(rows, shapes, parallel)


def _read_ahead(
    load: Callable[[int], dict[int, Example]], count: int
) -> Generator[dict[int, Example], None, None]:
    if not has_grain():
        yield from map(load, range(count))
        return
    import grain

    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    dataset = grain.MapDataset.range(count).map(load).to_iter_dataset(options)
    with contextlib.closing(iter(dataset)) as ahead:
        yield from ahead


def _local_rows(array: jax.ShapeDtypeStruct) -> list[int]:
    """The rows of a batch of which this process's devices hold a part."""
    indices = array.sharding.addressable_devices_indices_map(array.shape).values()
    return sorted({row for index in indices for row in range(array.shape[0])[index[0]]})


def to_devices(rows: dict[int, Example], shapes: Shapes, parallel: Parallelism) -> Batch[jax.Array]:
    """Sends each local device its tokens of sequences that are in natural order."""
    size, length = shapes.tokens.shape
    order = np.asarray(charm_jax.positions(length, parallel.layout, parallel.size("seq")))

    def place(field: str) -> jax.Array:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            mine, columns = range(size)[index[0]], order[index[1]]
            return np.stack([getattr(rows[row], field)[columns] for row in mine])

        shape = getattr(shapes, field)
        return jax.make_array_from_callback(shape.shape, shape.sharding, shard)

    segments = None if shapes.segments is None else place("segments")
    return Batch(place("tokens"), place("targets"), place("positions"), segments)


def random_batch(
    shapes: Shapes, parallel: Parallelism, length: int, vocab_size: int
) -> Batch[jax.Array]:
    """Random tokens for benchmarks. A packed batch has about four documents a sequence."""
    (size, padded), random = shapes.tokens.shape, np.random.default_rng(0)
    tokens = random.integers(vocab_size, size=(size, length + 1))
    starts = random.random(tokens.shape) < (0 if shapes.segments is None else 3 / length)
    rows = {row: example(tokens[row], starts[row], padded) for row in range(size)}
    return to_devices(rows, shapes, parallel)
