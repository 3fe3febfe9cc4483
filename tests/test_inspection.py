"""`explain` and `compile_for`."""

import importlib.metadata
import warnings
from functools import partial
from types import SimpleNamespace

import cases
import fake_gpus
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax import P, lax

import charm_jax
from charm_jax import Topology, compile_for, explain
from charm_jax._base import performance
from charm_jax.cluster import absent_gpus

X = jax.ShapeDtypeStruct((1, 16, 2, 4), jnp.float32)


def attend(x, **options):
    return charm_jax.dot_product_attention(x, x, x, **options)


def scanned(layer):
    return lambda x: lax.scan(lambda x, _: (layer(x), None), x, length=3)[0]


def gradient(function):
    return jax.grad(lambda x: function(x).sum())


SAVING = partial(
    jax.checkpoint,
    policy=jax.checkpoint_policies.save_only_these_names(*charm_jax.CHECKPOINT_NAMES),
)
JITTED = jax.jit(attend)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x, []),
        (lambda x: JITTED(JITTED(x)), [(False, 1)] * 2),
        (gradient(lambda x: JITTED(JITTED(x))), [(True, 1)] * 2),
        (gradient(lambda x: x * attend(lax.stop_gradient(x))), [(False, 1)]),
        (gradient(jax.checkpoint(lambda x: x * attend(lax.stop_gradient(x)))), [(False, 1)]),
        (gradient(lambda x: attend(x, return_residual=True)[1]), [(True, 1)]),
        (scanned(attend), [(False, 3)]),
        (gradient(scanned(attend)), [(True, 3)]),
        (gradient(scanned(jax.checkpoint(attend))), [(True, 3)]),
        (gradient(scanned(SAVING(attend))), [(True, 3)]),
    ],
)
def test_each_call_gets_one_record_however_it_is_transformed(function, expected):
    for _ in range(2):  # The second time, every trace is cached.
        assert [(r.differentiated, r.repeats) for r in explain(function, X)] == expected


def test_a_function_that_has_run_and_has_static_arguments():
    function = jax.jit(lambda x, n: attend(x[:, :n]), static_argnames="n")
    function(jnp.ones(X.shape), n=4)
    assert explain(function, jnp.ones(X.shape), n=4)[0].query_shape == (1, 4, 2, 4)


def test_vmap_adds_to_the_batch():
    (record,) = explain(jax.vmap(attend), jax.ShapeDtypeStruct((5, *X.shape), X.dtype))
    assert record.query_shape == (5, 16, 2, 4)


def test_flax_modules():
    attention_fn, x = charm_jax.flax.attention_fn(), jnp.ones((1, 16, 8))
    layer = nnx.MultiHeadAttention(2, 8, attention_fn=attention_fn, decode=False, rngs=nnx.Rngs(0))
    module = linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn)
    for function, first in ((nnx.jit(lambda m, x: m(x)), layer), (module.init, jax.random.key(0))):
        assert [record.key_shape for record in explain(function, first, x)] == [(1, 16, 2, 4)]


@pytest.mark.parametrize("inside", [False, True], ids=["global arrays", "shard_map"])
def test_the_figures_are_the_planners(inside):
    mesh, options = cases.mesh(seq=4), {"is_causal": True, "topology": Topology(2)}
    function = partial(attend, mesh=mesh, **options)
    if inside:
        local = partial(charm_jax.shard_attention, **options)
        spec = P(None, "seq")
        function = jax.shard_map(lambda x: local(x, x, x), mesh=mesh, in_specs=spec, out_specs=spec)
    sizes = {"batch": 1, "length": 65536, "heads": 1, "head_dim": 128}
    found = explain(gradient(function), jax.ShapeDtypeStruct(sizes.values(), jnp.bfloat16))
    expected = charm_jax.estimate("auto", devices=4, **sizes, **options)
    (record,) = found
    assert expected.schedule.rebalance and record.schedule == expected.schedule
    assert (record.query_shape, record.peak_bytes) == ((1, 16384, 1, 128), expected.peak_bytes)
    assert record.forward_seconds + record.backward_seconds == expected.seconds
    assert record.backward_bytes > record.forward_bytes > 0
    assert str(expected.schedule) in str(found) and "Blackwell GPU, not cpu" in str(found)


def test_decoding_sends_the_same_for_any_cache():
    def sent(slots):
        query, key = (jax.ShapeDtypeStruct((1, n, 2, 4), X.dtype) for n in (1, slots))
        step = partial(charm_jax.dot_product_attention, mesh=cases.mesh(seq=4))
        (record,) = explain(step, query, key, key)
        assert record.schedule is None and record.key_shape[1] == slots // 4
        return record.forward_bytes

    assert sent(16) == sent(64) > 0


@pytest.mark.filterwarnings("ignore::charm_jax.PerformanceWarning")
def test_a_record_keeps_a_warning_that_was_given_before():
    with fake_gpus.posing_as("H200"):
        first, second = (explain(partial(attend), X)[0] for _ in range(2))
    assert first == second and first.kernel == "xla" and "cast query" in first.warnings[0]


@pytest.mark.parametrize(
    ("card", "options", "message"),
    [
        ("v100", {"seq": 8}, "unknown GPU 'v100'; use one of 'a100', 'l20', 'h100', 'h200', "),
        ("h100", {}, "no axis"),
        ("h100", {"seq": 0}, "axis 'seq' is 0"),
        ("h100", {"seq": 10**9}, "number of GPUs is 1000000000"),
        ("h100", {"seq": 12}, "12 GPUs don't fill nodes of 8"),
        ("h100", {"seq": 8, "axis_types": "auto"}, "axis_types is 'auto'"),
    ],
)
def test_bad_clusters(card, options, message):
    with pytest.raises(ValueError, match=message), compile_for(card, **options):
        pass


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, "needs JAX's CUDA plugin; pip install jax-cuda13-plugin=="),
        ("0.9.0", "jaxlib's own version.*not 0.9.0"),
        (importlib.metadata.version("jaxlib"), "needs ptxas"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, version, message):
    plugin = version and SimpleNamespace(version=version, files=[])
    monkeypatch.setattr(absent_gpus, "_installed", lambda *names: plugin)
    monkeypatch.setattr(absent_gpus, "TOOLKIT", "/nowhere")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_ROOT", raising=False)
    with pytest.raises(RuntimeError, match=message), compile_for("h100", seq=8):
        pass


@pytest.mark.h100
def test_a_float32_call_on_8_h100_warns_once_with_the_fix(monkeypatch):
    monkeypatch.setattr(performance, "_told", set())
    step = jax.jit(
        gradient(lambda x: attend(attend(x, schedule="all_gather"), schedule="all_gather"))
    )
    with compile_for("h100", seq=8), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = jax.ShapeDtypeStruct((1, 1024, 2, 64), jnp.float32, sharding=P(None, "seq"))
        assert "mosaic_gpu" not in step.lower(x).compile().as_text()
    (warning,) = caught
    assert warning.category is charm_jax.PerformanceWarning and warning.filename == __file__
    assert "cast query, key and value to bfloat16" in str(warning.message)


@pytest.mark.h100
@pytest.mark.parametrize("described", [True, False], ids=["by the plugin", "by the library"])
def test_a_step_that_names_no_mesh_compiles_for_two_nodes(monkeypatch, described):
    if not described:
        monkeypatch.setattr(absent_gpus, "_devices", absent_gpus._devices.__wrapped__)
        monkeypatch.setattr(absent_gpus, "description", absent_gpus._basic_description)
    step = jax.jit(lambda x: attend(x, schedule="ring"))
    with compile_for("h200", seq=4, devices_per_node=2, axis_types=jax.sharding.AxisType.Explicit):
        x = jax.ShapeDtypeStruct((1, 1024, 2, 64), jnp.bfloat16, sharding=P(None, "seq"))
        assert "mosaic_gpu" in step.lower(x).compile().as_text()
        (record,) = explain(step, x)
    sizes = {"batch": 1, "length": 1024, "heads": 2, "head_dim": 64}
    expected = charm_jax.estimate("ring", Topology.preset("h200", group_size=2), devices=4, **sizes)
    assert (record.kernel, record.forward_seconds) == ("pallas", expected.forward_seconds)


@pytest.mark.h100
def test_running_on_absent_gpus_is_refused_in_words():
    with pytest.raises(RuntimeError, match="nothing can run"), compile_for("h100", seq=2):
        jnp.ones(3)
    assert jnp.ones(3).sum() == 3
