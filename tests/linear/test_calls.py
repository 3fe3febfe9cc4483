"""What a call of `linear_attention` refuses, sends and says of itself. Nothing is compiled."""

import functools
import warnings

import cases
import fake_gpus
import jax
import jax.numpy as jnp
import pytest
import traffic

from charm_jax import PerformanceWarning, explain, linear_attention


def arrays(tokens=256, size=128, dtype=jnp.bfloat16):
    key, value = (jax.ShapeDtypeStruct((1, tokens, heads, size), dtype) for heads in (2, 4))
    gate = jax.ShapeDtypeStruct((1, tokens, 4), jnp.float32)
    return {"query": key, "key": key, "value": value, "log_decay": gate, "beta": gate}


def attend(given, **options):
    return linear_attention(**given, mesh=cases.mesh(seq=4), **options)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("key", (1, 256, 2, 64), "bfloat16", r"key \(1, 256, 2, 64\) and value"),
        ("value", (1, 255, 4, 128), "bfloat16", r"value \(1, 255, 4, 128\); give \[B, T, K, H\]"),
        ("value", (1, 256, 3, 128), "bfloat16", "the 2 key heads must divide the value heads"),
        ("value", (1, 256, 4, 128), "float32", "value float32; cast them to one dtype"),
        ("log_decay", (1, 256, 2), "float32", r"log_decay has shape \(1, 256, 2\); .*256, 4\) or"),
        ("beta", (1, 256, 4, 128), "float32", r"beta has shape .*give \[B, T, N\] = \(1, 256, 4\)"),
        ("beta", (1, 256, 4), "int32", "beta is int32"),
        ("segment_ids", (256,), "int32", r"segment_ids have shape \(256,\); give .*\(1, 256\)"),
        ("initial_state", (1, 2, 128, 128), "float32", r"initial_state .*\(1, 4, 128, 128\)"),
    ],
)
def test_an_array_that_does_not_fit_is_named(name, shape, dtype, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(attend, arrays() | {name: jax.ShapeDtypeStruct(shape, dtype)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"implementation": "cudnn"}, 'use "pallas", "xla" or None'),
        ({"implementation": "pallas"}, "needs keys and values of 128 channels, not 8 and 8"),
        ({"layout": "zigzag"}, "length 12 does not divide into 8 zigzag chunks"),
        ({"scale": "big"}, "scale"),
    ],
)
def test_an_option_that_does_not_fit_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(attend, **options), arrays(12, 8))


@pytest.mark.parametrize("implementation", ["xla", "pallas"])
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_only_states_travel_and_explain_counts_them(layout, implementation):
    def loss(given):
        return attend(given, layout=layout, implementation=implementation).sum()

    def sent(tokens):  # An all-to-all keeps a quarter of its array.
        found = traffic.sends(jax.grad(loss), arrays(tokens))
        return sum(each.size * 3 // 4 for each in found)

    (record,) = explain(jax.grad(loss), arrays(512))
    assert sent(512) == sent(2**16) == record.forward_bytes + record.backward_bytes
    assert (record.kernel, record.shards, record.reordered) == (implementation, 4, False)
    assert record.value_shape == (1, 128, 4, 128) and record.differentiated
    assert "linear attention on 4 x cpu" in str(record)


@pytest.mark.parametrize(
    ("card", "given", "options", "kernel", "cause"),
    [
        ("H100", arrays(), {}, "pallas", None),
        ("H100", arrays(dtype=jnp.float32), {}, "xla", "needs bfloat16, not float32"),
        ("H100", arrays() | {"beta": None}, {}, "xla", "needs beta"),
        ("A100", arrays(), {}, "xla", "needs a Hopper GPU"),
        ("A100", arrays(), {"implementation": "xla"}, "xla", None),
        ("H100", arrays(tokens=1), {}, "xla", None),
    ],
)
def test_a_gpu_gets_the_kernel_or_a_warning_at_the_users_line(card, given, options, kernel, cause):
    jax.clear_caches()
    with fake_gpus.posing_as(card), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (record,) = explain(functools.partial(attend, **options), given)
    jax.clear_caches()
    told = [each for each in caught if each.category is PerformanceWarning]
    assert record.kernel == kernel and len(told) == len(record.warnings) == bool(cause)
    assert all(cause in str(each.message) and each.filename == __file__ for each in told)
