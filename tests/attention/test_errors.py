"""Bad input is named, with its fix, before anything compiles."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from charm_jax import Topology, dot_product_attention, shard_attention, to_layout


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": zeros(8, 8)}, r"query has shape \(8, 8\); give"),
        ({"query": "text"}, "query is a str; give an array"),
        ({"key": zeros(2, 8, 2, 4)}, "key has shape .* same batch and head size"),
        ({"value": zeros(2, 4, 2, 8)}, "value has shape .* same batch, length and heads"),
        ({"query": zeros(2, 8, 0, 8)}, "query has shape .* at least one head"),
        ({"query": zeros(2, 8, 3, 8)}, "3 heads don't group over the key's 2"),
        (
            {"query": zeros(2, 8, 4, 8, dtype=np.int32)},
            "query's dtype is int32; use one of float32",
        ),
        ({"key": zeros(2, 8, 2, 8, dtype=jnp.bfloat16)}, "key is bfloat16 and query is float32"),
        ({"mask": zeros(3, 8, dtype=bool)}, r"mask has shape \(3, 8\), which does not broadcast"),
        ({"mask": zeros(8, 8)}, "mask is float32; give a bool mask"),
        ({"bias": zeros(8, 8, dtype=bool)}, "bias is bool"),
        ({"segment_ids": zeros(2, 7, dtype=int)}, r"segment_ids has shape \(2, 7\)"),
        ({"segment_ids": zeros(2, 8)}, "segment_ids is float32; give integers"),
        ({"query_offset": 2**70}, "at most 64 bits"),
        ({"query_offset": 2**31 - 4, "alibi_slopes": zeros(4)}, "too far for ALiBi"),
        ({"local_window_size": (-(2**31), 0)}, "at least -268,435,456"),
        ({"query_seq_lengths": zeros(3, dtype=int)}, "query_seq_lengths has shape"),
        ({"query_offset": 0.5}, "query_offset is float64"),
        ({"sinks": zeros(2)}, r"sinks has shape \(2,\); give one for each query head"),
        ({"local_window_size": (0.5, 0)}, "local_window_size is 0.5; give a whole number"),
        ({"local_window_size": (1, 2, 3)}, r"give one size, or \(left, right\)"),
        ({"logits_soft_cap": 0}, "logits_soft_cap is 0; give a positive"),
        ({"dropout_rate": 0.1}, "dropout_rng is missing; pass a key"),
        ({"dropout_rate": 0.1, "dropout_rng": 7}, "dropout_rng is 7; pass one key"),
        ({"dropout_rate": 1.0}, "dropout_rate is 1.0"),
        ({"implementation": "triton"}, "unknown implementation 'triton'; use"),
        ({"implementation": "pallas"}, "or Blackwell GPU, not cpu"),
        ({"schedule": "rong"}, "unknown schedule 'rong'; use auto, ring"),
        ({"schedule": "3q3k"}, "does not cover 4 devices"),
        ({"schedule": "ring+rebalance", "layout": "zigzag"}, "needs the contiguous layout"),
        ({"layout": "spiral"}, "unknown layout 'spiral'; use one of"),
        ({"schedule": "ring+rebalance=striped"}, "rebalance to 'striped'; use zigzag or snake"),
        (
            {"layout": "zigzag", **cases.qkv(12)},
            "12 does not divide into 8 zigzag chunks; pad to 16",
        ),
        ({"topology": Topology(3)}, r"group_size 3 does not divide the 4 .* \[1, 2, 4\]"),
        ({"topology": "h100"}, "topology is 'h100'; give a charm_jax.Topology"),
        ({"axis_name": "sq"}, r"axis_name 'sq' is not an axis of the mesh; use one of \('seq',\)"),
        ({"batch_axis_name": "seq"}, "named twice"),
        ({"mesh": None, "axis_name": "seq"}, "there is no mesh; pass mesh="),
        ({"mesh": {"x": 4}}, "axis_name 'seq' is not an axis"),
        ({"mesh": {"data": 2, "seq": 2}}, "Auto axes .*pass batch_axis_name and head_axis_name"),
        ({"mesh": {"data": 4, "seq": 2}, "batch_axis_name": "data"}, "batch 2 does not divide"),
    ],
)
def test_bad_input(change, message):
    arguments = cases.qkv(8) | {"mesh": {"seq": 4}} | change
    arguments["mesh"] = arguments["mesh"] and cases.mesh(**arguments["mesh"])
    with pytest.raises(ValueError, match=message):
        dot_product_attention(**arguments)


def test_pallas_says_what_it_cannot_serve():
    with pytest.raises(ValueError, match=r'"pallas" can\'t serve: .*use "xla" or None'):
        jax.eval_shape(lambda x: dot_product_attention(**x, implementation="pallas"), cases.qkv(8))


def test_a_traced_flag():
    with pytest.raises(ValueError, match="is_causal is traced"):
        jax.jit(lambda causal: dot_product_attention(**cases.qkv(8), is_causal=causal))(True)


def test_each_entry_point_names_the_other():
    with pytest.raises(ValueError, match="call dot_product_attention"):
        shard_attention(**cases.qkv(8))
    spec = jax.P(None, "seq")
    mapped = jax.shard_map(
        dot_product_attention, mesh=cases.mesh(seq=2), in_specs=spec, out_specs=spec
    )
    with pytest.raises(ValueError, match="call shard_attention"):
        jax.eval_shape(mapped, *cases.qkv(8).values())


def test_dropout_on_shards_must_know_its_other_axes():
    spec = jax.P("data", "seq")
    mapped = jax.shard_map(
        lambda *x: shard_attention(*x, dropout_rate=0.5, dropout_rng=jax.random.key(0)),
        mesh=cases.mesh(data=2, seq=2),
        in_specs=spec,
        out_specs=spec,
    )
    with pytest.raises(ValueError, match=r"repeat its mask along \('data',\)"):
        jax.eval_shape(mapped, *cases.qkv(8).values())


def test_hidden_devices_on_several_processes_are_not_taken_for_one_group(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ValueError, match="pass topology="):
        dot_product_attention(**cases.qkv(8), mesh=cases.mesh(seq=4).abstract_mesh)


def test_reordering():
    with pytest.raises(ValueError, match="axis 1 is outside shape"):
        to_layout(np.arange(8), "zigzag", 2)
    with pytest.raises(ValueError, match="shards is 0"):
        to_layout(np.arange(8), "zigzag", 0, axis=0)
    x = jax.device_put(np.arange(8), jax.NamedSharding(cases.mesh(a=2, b=2), jax.P("a")))
    for shards, name, message in (
        (2, "c", "'c' is not an axis"),
        (4, "a", "axis_name 'a' has 2 devices"),
        (2, "b", r"\('a',\) shard the tokens"),
    ):
        with pytest.raises(ValueError, match=message):
            to_layout(x, "zigzag", shards, axis=0, axis_name=name)
