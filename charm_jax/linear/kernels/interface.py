"""What a kernel is given, and the stages that it offers.

Only the state passes from one chunk of tokens to the next. Within a chunk, let ``D[i, j]`` be the
decay from token j to token i (zero for j > i), ``enter[i]`` that from the chunk's start to token i,
and ``leave[j]`` that from token j to the chunk's end. With ``S`` the state at its start:

    A = beta * (K Kᵀ * D), below the diagonal
    U = (I + A)⁻¹ (beta * V)      W = (I + A)⁻¹ (beta * enter * K)
    X = U - W S                   the *updates*, which tokens write; without the delta rule, V
    S' = enter[-1] * S + (leave * K)ᵀ X
    O = scale * (enter * Q S + (Q Kᵀ * D) X)

This is the chunked form of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024).
"""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from jax import Array

CHUNK = 64


class Inputs(NamedTuple):
    """T is a multiple of the kernel's chunk size."""

    query: Array  # [B, T, K, H]
    key: Array  # [B, T, K, H]
    value: Array  # [B, T, N, V]
    log_decay: Array  # [B, T, N, 1 or H], in the state's dtype
    beta: Array | None  # [B, T, N], in the state's dtype

    @property
    def group(self) -> int:
        """How many value heads share a key head."""
        return self.value.shape[2] // self.key.shape[2]


class Kernel(Protocol):
    def chunk_size(self, tokens: int) -> int:
        """What a run of that many tokens is padded to a multiple of."""

    def scan(self, inputs: Inputs, state: Array) -> tuple[Any, Array]:
        """Carries ``state``, ``[B, N, H, columns]``, through the chunks. Gives a pytree with what
        `outputs` needs of each chunk, and the last state. Columns past V have values of zero."""

    def outputs(self, chunks: Any, first: int, columns: int, scale: float) -> Array:
        """``[B, T, N, columns]``: the outputs for some of the state's columns."""


@runtime_checkable
class BackwardKernel(Kernel, Protocol):
    """A kernel with a backward pass of its own, which recomputes what the forward pass kept of each
    chunk. JAX differentiates the stages of any other kernel."""

    def prepare_backward(self, inputs: Inputs, d_out: Array, scale: float) -> Any:
        """A pytree with all that the later stages read and that depends on no state."""

    def rescan(self, prepared: Any, state: Array) -> tuple[Any, Array]:
        """As `Kernel.scan`."""

    def scan_backward(self, prepared: Any, d_state: Array, keep: bool) -> tuple[Any, Array]:
        """Carries the last state's gradient back through the chunks. Gives what `gradients` needs
        of each chunk, or without ``keep`` nothing, and the first state's gradient."""

    def output_gradients(self, prepared: Any, chunks: Any, scale: float) -> Any:
        """The part of the gradients that does not depend on `scan_backward`."""

    def gradients(self, prepared: Any, chunks: Any, d_chunks: Any, so_far: Any) -> Inputs:
        """Completes them."""
