"""Runs an attention call and holds its outputs and gradients to the float64 reference."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from drawn_masks import Relative, Ruled, natural

import charm_jax
from charm_jax import reference
from charm_jax.attention.one_device import on_one_device

DIFFERENTIABLE = ("query", "key", "value", "bias", "alibi_slopes", "sinks")
TRACED = ("mask", "segment_ids", "query_seq_lengths", "key_value_seq_lengths")


def mesh(explicit=False, **sizes):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    devices = np.array(jax.devices()[: math.prod(sizes.values())]).reshape(tuple(sizes.values()))
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def over(shards):
    """How to shard the sequence: on a mesh, or with too few devices for one, on one device."""
    if shards <= jax.device_count():
        return {"mesh": mesh(seq=shards)}
    return {"attend": functools.partial(on_one_device, shards=shards)}


def qkv(
    length, keys=None, batch=2, heads=4, kv_heads=2, size=8, value_size=None, dtype=jnp.float32
):
    normal = np.random.default_rng(0).standard_normal
    keys = keys or length
    return {
        "query": normal((batch, length, heads, size)).astype(dtype),
        "key": normal((batch, keys, kv_heads, size)).astype(dtype),
        "value": normal((batch, keys, kv_heads, value_size or size)).astype(dtype),
    }


def reorder(arrays, move):
    def one(name, x):
        if isinstance(x, charm_jax.masks.Mask):
            data = {
                kind: jax.tree.map(move, getattr(x, kind)) for kind in ("query_data", "key_data")
            }
            return replace(x, **data)
        if name in ("bias", "mask") and x.ndim == 4:
            for axis in (2, 3):
                x = move(x, axis=axis) if x.shape[axis] > 1 else x
            return x
        by_token = name in ("query", "key", "value", "segment_ids", "out", "residual")
        return jax.tree.map(move, x) if by_token else x

    return {name: one(name, x) for name, x in arrays.items()}


def dropout_scale(arguments, rate, rng):
    """The mask as one device draws it: with flat logits and identity values it is the output."""
    batch, queries, heads, _ = arguments["query"].shape
    keys = arguments["key"].shape[1]
    out = charm_jax.dot_product_attention(
        np.zeros((batch, queries, heads, 1), np.float32),
        np.zeros((batch, keys, 1, 1), np.float32),
        np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (batch, keys, 1, keys)),
        query_offset=arguments.get("query_offset", 0),
        dropout_rate=rate,
        dropout_rng=rng,
    )
    return (np.asarray(out).swapaxes(1, 2) > 0) / (1 - rate)


def run(
    arguments,
    shards=1,
    layout="contiguous",
    attend=charm_jax.dot_product_attention,
    pulled=("out", "residual"),
    constant=(),
    **how,
):
    """(found, expected), in natural order. The reference sees `arguments` and not `how`. Those
    that `constant` names are known at trace time."""
    query, value = arguments["query"], arguments["value"]
    normal = np.random.default_rng(1).standard_normal
    cotangents = {
        "out": normal((*query.shape[:3], value.shape[3])).astype(query.dtype),
        "residual": normal(query.shape[:3]).astype(np.float32),
    }
    cotangents = {name: x * (name in pulled) for name, x in cotangents.items()}
    scale = 1.0
    if how.get("dropout_rate"):
        scale = dropout_scale(arguments, how["dropout_rate"], how["dropout_rng"])
    plain, bias = dict(arguments), arguments.get("bias")
    where = natural(*query.shape[:2], value.shape[1], arguments.get("query_offset", 0))
    if isinstance(ruled := arguments.get("mask"), Ruled):
        plain["mask"], arguments = ruled.dense, arguments | {"mask": ruled.mask}
    if isinstance(bias, Relative):
        plain["bias"], arguments = bias.table[bias.index(*where)], arguments | {"bias": bias.table}
    expected = reference.attention(
        d_out=cotangents["out"], d_residual=cotangents["residual"], dropout_scale=scale, **plain
    )
    if isinstance(bias, Relative):
        expected["bias"] = bias.gradient(*where, expected["bias"])

    there, back = (
        functools.partial(move, layout=layout, shards=shards)
        for move in (charm_jax.to_layout, charm_jax.from_layout)
    )
    static, cotangents = reorder(arguments, there), reorder(cotangents, there)
    inputs, traced = (
        {n: static.pop(n) for n in ns if n in static and n not in constant}
        for ns in (DIFFERENTIABLE, TRACED)
    )

    @jax.jit
    def both(inputs, traced, cotangents):
        def loss(inputs):
            if isinstance(bias, Relative):
                inputs = inputs | {"bias": bias.function(inputs["bias"])}
            out, residual = attend(
                **inputs, **traced, **static, **how, layout=layout, return_residual=True
            )
            seen = jnp.where(jnp.isneginf(residual), 0, residual)
            terms = {"out": out, "residual": seen}
            total = sum((terms[name] * cotangents[name]).sum() for name in pulled)
            return total, {"out": out, "residual": residual}

        gradients, outputs = jax.grad(loss, has_aux=True)(inputs)
        return outputs | gradients

    return reorder(jax.device_get(both(inputs, traced, cotangents)), back), expected


def assert_close(found, expected, tolerance=1e-5):
    errors = {name: reference.error(found[name], expected[name]) for name in expected}
    assert max(errors.values()) <= tolerance, errors


def check(arguments, *positional, tolerance=1e-5, **how):
    assert_close(*run(arguments, *positional, **how), tolerance)
