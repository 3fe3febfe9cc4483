"""Plain float64 attention and linear attention, with their gradients, in NumPy. They share no code
with what they check."""

from typing import Any

import numpy as np


def attention(
    query: Any,
    key: Any,
    value: Any,
    d_out: Any = None,
    d_residual: Any = None,
    *,
    bias: Any = None,
    mask: Any = None,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: tuple[int, int] | None = None,
    segment_ids: Any = None,
    query_offset: Any = 0,
    logits_soft_cap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    dropout_scale: Any = 1.0,
) -> dict[str, np.ndarray]:
    """Attention's ``out`` and ``residual`` (the log-sum-exp), in a dict. Given ``d_out``, the dict
    also has each input's gradient under that input's name.

    The arguments are those of `charm_jax.dot_product_attention`, with tokens in natural order and
    dense masks and biases. ``dropout_scale``, ``[B, N, T, S]``, multiplies the softmax's weights.
    """
    q, k, v = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (query, key, value))
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    k, v = (np.repeat(x, heads // kv_heads, 1) for x in (k, v))
    scale = size**-0.5 if scale is None else scale
    row, column = np.arange(queries)[:, None], np.arange(keys)
    distance = row + np.reshape(query_offset, (-1, 1, 1, 1)) - column

    seen = np.ones((batch, heads, queries, keys), bool) & (True if mask is None else np.array(mask))
    if is_causal:
        seen &= distance >= 0
    if local_window_size is not None:
        seen &= (distance <= local_window_size[0]) & (-distance <= local_window_size[1])
    for index, lengths in ((row, query_seq_lengths), (column, key_value_seq_lengths)):
        if lengths is not None:
            seen &= index < np.reshape(lengths, (-1, 1, 1, 1))
    if segment_ids is not None:
        of_rows, of_columns = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        seen &= np.array(of_rows)[:, None, :, None] == np.array(of_columns)[:, None, None, :]

    logits = scale * q @ k.swapaxes(2, 3)
    cap_slope: Any = 1.0
    if logits_soft_cap is not None:
        logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
        cap_slope = 1 - (logits / logits_soft_cap) ** 2
    if bias is not None:
        logits = logits + np.asarray(bias, np.float64)
    if alibi_slopes is not None:
        logits = logits - np.asarray(alibi_slopes, np.float64)[:, None, None] * np.abs(distance)
    logits = np.where(seen, logits, -np.inf)
    sink = -np.inf if sinks is None else np.asarray(sinks, np.float64)[:, None, None]
    residual = np.logaddexp(np.logaddexp.reduce(logits, 3, keepdims=True), sink)
    shift = np.where(np.isneginf(residual), 0, residual)
    weights = np.exp(logits - shift)
    results = {
        "out": ((weights * dropout_scale) @ v).swapaxes(1, 2),
        "residual": residual[..., 0].swapaxes(1, 2),
    }
    if d_out is None:
        return results

    def sum_over_query_heads(x: np.ndarray) -> np.ndarray:
        return x.reshape(batch, kv_heads, -1, *x.shape[2:]).sum(2).swapaxes(1, 2)

    d_o = np.asarray(d_out, np.float64).swapaxes(1, 2)
    d_weights = d_o @ v.swapaxes(2, 3) * dropout_scale
    minus_delta = -(weights * d_weights).sum(3, keepdims=True)
    if d_residual is not None:
        minus_delta += np.asarray(d_residual, np.float64).swapaxes(1, 2)[..., None]
    d_logits = weights * (d_weights + minus_delta)
    d_scores = scale * d_logits * cap_slope
    results["query"] = (d_scores @ k).swapaxes(1, 2)
    results["key"] = sum_over_query_heads(d_scores.swapaxes(2, 3) @ q)
    results["value"] = sum_over_query_heads((weights * dropout_scale).swapaxes(2, 3) @ d_o)
    if bias is not None:
        broadcast = tuple(axis for axis, n in enumerate(np.shape(bias)) if n == 1)
        results["bias"] = d_logits.sum(broadcast, keepdims=True)
    if alibi_slopes is not None:
        results["alibi_slopes"] = -(d_logits * np.abs(distance)).sum((0, 2, 3))
    if sinks is not None:
        results["sinks"] = (np.exp(sink - shift) * minus_delta).sum((0, 2, 3))
    return results


def linear_attention(
    query: Any,
    key: Any,
    value: Any,
    log_decay: Any = None,
    beta: Any = None,
    *,
    scale: float | None = None,
    segment_ids: Any = None,
    initial_state: Any = None,
    d_out: Any = None,
    d_state: Any = 0.0,
) -> dict[str, np.ndarray]:
    """The recurrence's ``out`` and final ``state``, a token at a time. Given ``d_out``, the dict
    also has each input's gradient under that input's name.

    The arguments are those of `charm_jax.linear_attention`, with tokens in natural order.
    """
    q, k, v = (np.asarray(x, np.float64) for x in (query, key, value))
    (batch, tokens, heads, value_size), (key_heads, size) = v.shape, k.shape[2:]
    q, k = (np.repeat(x, heads // key_heads, 2) for x in (q, k))
    scale = size**-0.5 if scale is None else scale
    decay = np.exp(np.zeros(v.shape[:3]) if log_decay is None else np.array(log_decay, np.float64))
    decay = decay.reshape(batch, tokens, heads, -1, 1)
    if segment_ids is not None:
        ids = np.asarray(segment_ids)
        decay[:, 1:][ids[:, 1:] != ids[:, :-1]] = 0
    step = np.ones(v.shape[:3]) if beta is None else np.asarray(beta, np.float64)
    erases = beta is not None

    def read(state: np.ndarray, x: np.ndarray) -> np.ndarray:
        return (x[:, :, None] @ state)[:, :, 0]

    def outer(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x[..., None] * y[:, :, None]

    states, errors = [np.zeros((batch, heads, size, value_size))], []
    if initial_state is not None:
        states = [np.asarray(initial_state, np.float64)]
    for t in range(tokens):
        decayed = decay[:, t] * states[t]
        errors.append(v[:, t] - erases * read(decayed, k[:, t]))
        states.append(decayed + outer(k[:, t], step[:, t, :, None] * errors[t]))
    out = np.stack([scale * read(states[t + 1], q[:, t]) for t in range(tokens)], 1)
    results = {"out": out, "state": states[-1]}
    if d_out is None:
        return results

    d_o, d_s = scale * np.asarray(d_out, np.float64), np.asarray(d_state, np.float64)
    d_q, d_k, d_v, d_g, d_step = (np.zeros(x.shape) for x in (q, k, v, k, step))
    for t in reversed(range(tokens)):
        decayed = decay[:, t] * states[t]
        d_q[:, t] = read(states[t + 1].swapaxes(2, 3), d_o[:, t])
        d_s = d_s + outer(q[:, t], d_o[:, t])
        d_update = read(d_s, k[:, t])
        d_step[:, t] = (d_update * errors[t]).sum(2)
        d_v[:, t] = step[:, t, :, None] * d_update
        d_k[:, t] = read(d_s.swapaxes(2, 3), step[:, t, :, None] * errors[t])
        if erases:
            d_k[:, t] -= read(decayed.swapaxes(2, 3), d_v[:, t])
            d_s = d_s - outer(k[:, t], d_v[:, t])
        d_g[:, t] = (d_s * decayed).sum(3)
        d_s = decay[:, t] * d_s
    d_q, d_k = (x.reshape(batch, tokens, key_heads, -1, size).sum(3) for x in (d_q, d_k))
    results |= {"query": d_q, "key": d_k, "value": d_v}
    if log_decay is not None:
        results["log_decay"] = d_g if np.ndim(log_decay) == 4 else np.asarray(d_g.sum(3))
    if beta is not None:
        results["beta"] = d_step
    if initial_state is not None:
        results["initial_state"] = d_s
    return results


def error(found: Any, expected: np.ndarray) -> float:
    """The largest difference, relative to the largest expected value. NaN counts as infinite."""
    found, finite = np.asarray(found, np.float64), np.isfinite(expected)
    if found.shape != expected.shape or not np.array_equal(found[~finite], expected[~finite]):
        return np.inf
    worst = np.abs(found[finite] - expected[finite]).max(initial=0)
    largest = np.abs(expected[finite]).max(initial=0)
    return np.inf if np.isnan(worst) else float(worst / (largest or 1))
