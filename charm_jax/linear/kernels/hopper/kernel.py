"""The stages of both passes, and the small per-token arithmetic between them, left to XLA."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from charm_jax.linear.kernels.hopper import gradients, prepare
from charm_jax.linear.kernels.hopper.outputs import outputs
from charm_jax.linear.kernels.hopper.scan import scan
from charm_jax.linear.kernels.hopper.tiles import DTYPE, SIZE
from charm_jax.linear.kernels.interface import CHUNK, Inputs

# Stands for -inf: its exponential is zero in float32. The kernels subtract sums of log-decays, so
# a chunk full of these still leaves a decay right to 2⁻¹⁰, which is finer than bfloat16.
LOWEST_LOG_DECAY = -128.0

Arrays = dict[str, Array]


def refusal(inputs: Inputs) -> str | None:
    """Why the kernel can't serve inputs of these shapes and dtypes."""
    sizes = inputs.key.shape[3], inputs.value.shape[3]
    if inputs.beta is None:
        return "it needs beta, for the delta rule"
    if inputs.log_decay.shape[3] > 1:
        return "it needs one decay for each head, not for each channel"
    if sizes != (SIZE, SIZE):
        return "it needs keys and values of {} channels, not {} and {}".format(SIZE, *sizes)
    if inputs.key.dtype != DTYPE:
        return f"it needs bfloat16, not {inputs.key.dtype}"
    return None


@dataclass(frozen=True)
class HopperKernel:
    """A `kernels.interface.BackwardKernel`."""

    def chunk_size(self, tokens: int) -> int:
        return CHUNK

    def scan(self, inputs: Inputs, state: Array) -> tuple[Arrays, Array]:
        return self.rescan(_solved(inputs, keep_inverse=False), state)

    def outputs(self, chunks: Arrays, first: int, columns: int, scale: float) -> Array:
        assert columns == SIZE
        return outputs(chunks, first, scale)

    def prepare_backward(self, inputs: Inputs, d_out: Array, scale: float) -> Arrays:
        solved = _solved(inputs, keep_inverse=True)
        return (
            solved
            | prepare.from_outputs(inputs.query, inputs.key, d_out, solved["log_enter"], scale)
            | {"d_out": d_out}
        )

    def rescan(self, prepared: Arrays, state: Array) -> tuple[Arrays, Array]:
        arrays = _some(prepared, "key", "minus_w", "log_enter") | {"start": prepared["u"]}
        chunks, final = scan(arrays, state, keep=True)
        return chunks | _some(prepared, "query", "key", "log_enter"), final

    def scan_backward(self, prepared: Arrays, d_state: Array, keep: bool) -> tuple[Arrays, Array]:
        arrays = _some(prepared, "key", "minus_w", "log_enter", "queries", "d_out")
        return scan(arrays | {"start": prepared["d_updates"]}, d_state, keep)

    def output_gradients(self, prepared: Arrays, chunks: Arrays, scale: float) -> Arrays:
        return gradients.through_outputs(chunks | _some(prepared, "d_out"), scale)

    def gradients(
        self, prepared: Arrays, chunks: Arrays, d_chunks: Arrays, so_far: Arrays
    ) -> Inputs:
        found = gradients.through_updates(
            _some(prepared, "key", "value", "log_enter", "beta", "inverse")
            | _some(chunks, "states", "updates")
            | {f"d_{name}": x for name, x in d_chunks.items()}
            | _some(so_far, "d_key")
        )
        pairs, enter = (_in_chunks(so_far[name] + found[name]) for name in ("pairs", "enter"))
        leave, whole = (_in_chunks(found[name]) for name in ("leave", "whole"))
        # A token's decay is in `enter` from that token on, and in `leave` before it.
        before = jnp.pad(leave[..., :-1], [(0, 0)] * 3 + [(1, 0)])
        d_log_decay = pairs + lax.cumsum(enter, 3, reverse=True) + lax.cumsum(before, 3)
        d_log_decay = (d_log_decay + whole.sum(3, keepdims=True)).reshape(found["pairs"].shape)
        return Inputs(
            so_far["d_query"],
            found["d_key"],
            found["d_value"],
            d_log_decay.swapaxes(1, 2)[..., None],
            found["d_beta"].swapaxes(1, 2),
        )


def _solved(inputs: Inputs, keep_inverse: bool) -> Arrays:
    """The inputs as the kernels read them, with what `prepare.solve` gives."""
    assert inputs.beta is not None
    beta = inputs.beta.swapaxes(1, 2)
    log_decay = jnp.maximum(inputs.log_decay[..., 0], LOWEST_LOG_DECAY).swapaxes(1, 2)
    log_enter = lax.cumsum(_in_chunks(log_decay), 3).reshape(beta.shape)
    arrays = {"query": inputs.query, "key": inputs.key, "value": inputs.value}
    arrays |= {"log_enter": log_enter, "beta": beta}
    return arrays | prepare.solve(inputs.key, inputs.value, log_enter, beta, keep_inverse)


def _in_chunks(vector: Array) -> Array:
    return vector.reshape(*vector.shape[:2], -1, CHUNK)


def _some(arrays: Arrays, *names: str) -> Arrays:
    return {name: arrays[name] for name in names}
