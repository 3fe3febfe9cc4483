"""The two entry points. Their keywords' defaults are those of `Arguments`, and `keywords.py` has
the types that editors complete."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from charm_jax.attention import dispatch
from charm_jax.attention.arguments import Arguments
from charm_jax.attention.keywords import (
    GlobalKeywords,
    ShardKeywords,
)
from charm_jax.masks import Bias, Mask


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | Bias | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    return_residual: Literal[False] = False,
    **keywords: Unpack[GlobalKeywords],
) -> Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | Bias | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[GlobalKeywords],
) -> tuple[Array, Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | Bias | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    return_residual: bool,
    **keywords: Unpack[GlobalKeywords],
) -> Array | tuple[Array, Array]: ...
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | Bias | None = None,
    mask: ArrayLike | Mask | None = None,
    **keywords: Any,
) -> Array | tuple[Array, Array]:
    """``jax.nn.dot_product_attention`` over a sequence that is sharded across devices.

    Args:
      query: ``[B, T, N, H]``, global, sharded or not. The batch axis may be left out.
      key: ``[B, S, K, H]``, with K dividing N.
      value: ``[B, S, K, V]``.
      bias: added to the logits: `masks.bias_from_function`'s, or an array that broadcasts to
        ``[B, N, T, S]``.
      mask: a `masks.Mask`, or a bool array of that shape, true where a query may see a key.
      scale: multiplies ``q·k``; ``1 / sqrt(H)`` by default.
      is_causal: a query sees no key at a later position.
      query_seq_lengths: ``[B]``; later queries see nothing.
      key_value_seq_lengths: ``[B]``; later keys are hidden.
      local_window_size: how many keys a query sees to its (left, right), or to both sides.
      implementation: ``"xla"``, ``"pallas"``, ``"pallas_deterministic"`` (the same bits on every
        run), ``"cudnn"``, or ``None`` for the fastest of our own that fits.
      return_residual: also give the log-sum-exp, float32 ``[B, T, N]`` and differentiable.
      segment_ids: ``[B, T]``, or a (query, key) pair; tokens attend within their segment.
      query_offset: the position of query 0 among the keys; scalar or ``[B]``, and may be traced.
      logits_soft_cap: ``cap * tanh(logits / cap)``, after the scale and before bias and ALiBi.
      alibi_slopes: ``[N]``; adds ``-slope * |query position - key position|``.
      sinks: ``[N]``; one more logit in each softmax, with no value.
      dropout_rate: the share of weights to drop.
      dropout_rng: a key, which gives one mask under every schedule, layout and mesh.
      mesh: by default that of ``jax.set_mesh``, or of the inputs.
      axis_name: the mesh axes that shard the sequence; ``"seq"`` by default.
      batch_axis_name: those that shard the batch. Explicit ones are inferred; ``()`` is none.
      head_axis_name: those that shard the heads, likewise.
      schedule: a schedule's name, a `Schedule`, or ``"auto"`` for the cheapest.
      layout: the order of the tokens: ``"contiguous"``, ``"zigzag"``, ``"striped"`` or
        ``"snake"``, which also balances packed documents.
      topology: which devices share fast links; read from the mesh by default.

    Returns:
      ``[B, T, N, V]`` in the inputs' dtype and layout, and the residual if asked for. A query
      that sees no key gives zeros, a residual of -inf and zero gradients.
    """
    given = _arguments("dot_product_attention", bias, mask, keywords)
    out, residual = dispatch.on_global_arrays(query, key, value, given)
    return out if residual is None else (out, residual)


@overload
def shard_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | Bias | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    return_residual: Literal[False] = False,
    **keywords: Unpack[ShardKeywords],
) -> Array: ...
@overload
def shard_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | Bias | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[ShardKeywords],
) -> tuple[Array, Array]: ...
@overload
def shard_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | Bias | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    return_residual: bool,
    **keywords: Unpack[ShardKeywords],
) -> Array | tuple[Array, Array]: ...
def shard_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | Bias | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    replicated_queries: bool | None = None,
    replicated_keys: bool | None = None,
    **keywords: Any,
) -> Array | tuple[Array, Array]:
    """`dot_product_attention` on local shards, inside the caller's ``shard_map``.

    Arrays hold this device's batch, tokens and heads. Lengths, windows and offsets count global
    positions, and the key axis of a dense ``bias`` or ``mask`` spans all the shards.

    Args:
      mesh: only read for its topology.
      batch_axis_name: with ``head_axis_name``, gives each shard's global coordinates to dropout
        and to a bias function.
      replicated_queries: every device has all the queries, as in decoding, and gets the whole
        output. A dense ``bias`` or ``mask`` then spans this device's keys alone. By default it is
        read from the arrays' types, which ``check_vma=False`` erases.
      replicated_keys: every device has all the keys and values, as in cross-attention to a short
        text. Nothing is then sent but the sum of their gradients. By default, likewise.
    """
    given = _arguments("shard_attention", bias, mask, keywords)
    out, residual = dispatch.on_shards(
        query, key, value, given, replicated_queries, replicated_keys
    )
    return out if residual is None else (out, residual)


def _arguments(
    function: str,
    bias: ArrayLike | Bias | None,
    mask: ArrayLike | Mask | None,
    keywords: dict[str, Any],
) -> Arguments:
    if unknown := [name for name in keywords if name not in _KEYWORDS]:
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")
    return Arguments(bias=bias, mask=mask, **keywords)


def _show_keywords(function: Callable[..., Any]) -> None:
    """Has `help` and `inspect.signature` list each keyword with its default."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    parameters = [*own[:5], *_KEYWORDS.values(), *own[5:]]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]


_KEYWORDS = {
    name: parameter
    for name, parameter in inspect.signature(Arguments).parameters.items()
    if name in {*GlobalKeywords.__optional_keys__, "return_residual"}
}
_show_keywords(dot_product_attention)
_show_keywords(shard_attention)
