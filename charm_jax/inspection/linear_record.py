"""What `explain` says of a call of linear attention."""

import math
from dataclasses import dataclass

from charm_jax._base import marker
from charm_jax.inspection.report import Shape, report
from charm_jax.linear.kernels.interface import BackwardKernel
from charm_jax.linear.per_shard import CallRecord


@dataclass(frozen=True)
class LinearRecord:
    """One call of `linear_attention`. Shapes and bytes are one device's; figures are modelled."""

    query_shape: Shape
    key_shape: Shape
    value_shape: Shape
    dtype: str
    device: str
    shards: int
    reordered: bool  # Whether tokens travel too, into natural order and back.
    kernel: str
    reason: str
    forward_bytes: int  # Sent.
    backward_bytes: int
    differentiated: bool  # Otherwise the backward figure is zero.
    repeats: int  # The turns of the scans around the call. Figures are for one.
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        travels = "tokens, to natural order and back, and states" if self.reordered else "states"
        passes = [("forward", self.forward_bytes)]
        passes += [("backward", self.backward_bytes)] * self.differentiated
        lines = [
            ("travels", travels if self.shards > 1 else "nothing: one shard"),
            ("kernel", f"{self.kernel}: {self.reason}"),
            *((name, f"{sent / 1e6:,.1f} MB sent") for name, sent in passes),
        ]
        what = f"linear attention on {self.shards} x {self.device}"
        shapes = self.query_shape, self.key_shape, self.value_shape
        return report(what, self.repeats, self.dtype, shapes, lines, self.warnings)


def describe(seen: marker.Sighting) -> LinearRecord:
    note = seen.note
    assert isinstance(note, CallRecord)
    runs, (key, value) = note.runs, note.inputs[1:3]
    # A `vmap` that binds the sequence's axes stands for devices, and any other for examples.
    copies = seen.copies // math.prod(size for _, size in runs.vmapped)
    key_shape, value_shape = (
        (copies * batch, tokens, heads, size)
        for batch, tokens, heads, size in (key.shape, value.shape)
    )
    forward_bytes, backward_bytes = (copies * _sent(note, backward) for backward in (False, True))
    return LinearRecord(
        key_shape,
        key_shape,
        value_shape,
        key.dtype.name,
        note.chip.kind,
        runs.shards,
        note.reordered,
        note.choice.name,
        note.choice.reason,
        forward_bytes,
        backward_bytes * seen.backward,
        seen.backward,
        seen.repeats,
        tuple(filter(None, [note.choice.warning])),
    )


def _sent(note: CallRecord, backward: bool) -> int:
    """The bytes of a pass's two all-to-alls of states, and of any reordering of its tokens."""
    runs, inputs = note.runs, note.inputs
    (batch, _, heads, value_size), size = inputs.value.shape, inputs.key.shape[3]
    matrix_columns = 1 if inputs.beta is None else size
    if backward and isinstance(note.choice.kernel, BackwardKernel):
        matrix_columns = 0  # It has kept the forward pass's.
    states = runs.per_shard * math.ceil(batch * heads / runs.shards) * (runs.shards - 1)
    sent = states * size * (2 * value_size + matrix_columns) * inputs.log_decay.dtype.itemsize
    if note.reordered:
        arrays = (x for x in (*inputs, inputs.value) if x is not None)  # The last is the output.
        sent += sum(x.size * x.dtype.itemsize for x in arrays) * (runs.shards - 1) // runs.shards
    return sent
