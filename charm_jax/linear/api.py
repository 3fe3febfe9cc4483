"""The entry point."""

from typing import Literal, TypedDict, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from charm_jax._base.checks import flag
from charm_jax._base.overlap import AxisName
from charm_jax.layouts import Layout
from charm_jax.linear import arguments, dispatch
from charm_jax.linear.kernels.table import KernelName
from charm_jax.sharding.meshes import AnyMesh


class Keywords(TypedDict, total=False):
    """For the overloads, which spell only ``return_state``, since it decides the result's type."""

    scale: float | None
    segment_ids: ArrayLike | None
    initial_state: ArrayLike | None
    implementation: KernelName | None
    layout: Layout
    mesh: AnyMesh | None
    axis_name: AxisName | None
    batch_axis_name: AxisName | None
    head_axis_name: AxisName | None


@overload
def linear_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    return_state: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Array: ...
@overload
def linear_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    return_state: Literal[True],
    **keywords: Unpack[Keywords],
) -> tuple[Array, Array]: ...
@overload
def linear_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    return_state: bool,
    **keywords: Unpack[Keywords],
) -> Array | tuple[Array, Array]: ...
def linear_attention(  # type: ignore[misc]
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    scale: float | None = None,
    segment_ids: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    implementation: KernelName | None = None,
    layout: Layout = "contiguous",
    mesh: AnyMesh | None = None,
    axis_name: AxisName | None = None,
    batch_axis_name: AxisName | None = None,
    head_axis_name: AxisName | None = None,
) -> Array | tuple[Array, Array]:
    """A linear recurrence over a sequence that is sharded across devices.

    Each head has a state ``S`` of shape ``[H, V]``, and for each token in turn::

        S = exp(log_decay) * S
        S = S + outer(k, v)                     # without beta: Mamba-2, GLA, RetNet
        S = S + outer(k, beta * (v - S.T @ k))  # with beta: Gated DeltaNet, Kimi's KDA
        out = scale * S.T @ q

    The arrays are global, or shards where a ``shard_map`` binds ``axis_name``. All of them may
    leave out the batch axis.

    Args:
      query: ``[B, T, K, H]``. The caller normalises queries and keys.
      key: ``[B, T, K, H]``.
      value: ``[B, T, N, V]``, with K dividing N. Neighbouring heads share a query and a key.
      log_decay: ``[B, T, N]``, or ``[B, T, N, H]`` for each key channel. From 0, which keeps the
        state and is the default, to ``-inf``, which clears it.
      beta: ``[B, T, N]``, the delta rule's step size. For unit keys it is stable from 0 to 2.
      scale: a Python number; ``1 / sqrt(H)`` by default.
      segment_ids: integers ``[B, T]``. The state is cleared wherever a token's id differs from
        that of the token before it.
      initial_state: ``[B, N, H, V]``, the state before the first token; zero by default.
      return_state: also return the state after the last token, in float32. Both states are whole
        on every shard of the sequence.
      implementation: ``"pallas"`` or ``"xla"``; by default the fastest that serves the call.
      layout: the order of the tokens, in every array and in the output.
      mesh: with ``axis_name``, ``batch_axis_name`` and ``head_axis_name``, as in
        `dot_product_attention`.

    Returns:
      The output ``[B, T, N, V]`` in the queries' dtype, or ``(output, state)``.
    """
    operands, unbatched = arguments.check(
        query, key, value, log_decay, beta, segment_ids, initial_state
    )
    static = arguments.check_static(
        operands, scale, implementation, layout, flag("return_state", return_state)
    )
    results = dispatch.run(operands, static, mesh, axis_name, batch_axis_name, head_axis_name)
    out, *state = (x[0] if unbatched else x for x in results)
    return (out, state[0]) if state else out
