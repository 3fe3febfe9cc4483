"""A slow path on a GPU warns once, at the user's line, with the fix."""

import warnings
from functools import partial

import cases
import fake_gpus
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding

import charm_jax
from charm_jax import PerformanceWarning, dot_product_attention, masks
from charm_jax.kernels.interface import Partial


def array(*shape, dtype=jnp.bfloat16, mesh=None, spec=()):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and NamedSharding(mesh, P(*spec)))


def explicit(**axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes), (AxisType.Explicit,) * len(axes))


@pytest.fixture
def told(monkeypatch):
    """The warnings from tracing a function for an H100. The kernels themselves are left out."""
    monkeypatch.setattr(
        charm_jax.attention.per_shard,
        "attend",
        lambda job, operands, _: Partial(operands.query, operands.query[..., 0].swapaxes(1, 2)),
    )

    def trace(function, *arguments, card="H100"):
        with fake_gpus.posing_as(card), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            jax.eval_shape(function, *arguments)
        found = [each for each in caught if each.category is PerformanceWarning]
        assert {each.filename for each in found} <= {__file__}
        return [str(each.message) for each in found]

    jax.clear_caches()
    yield trace
    jax.clear_caches()


@pytest.mark.parametrize(
    ("x", "options", "card", "said"),
    [
        (array(1, 128, 2, 64, dtype="float32"), {}, "H100", "not float32; cast query, key"),
        (array(1, 128, 2, 640), {}, "H100", "up to 576, not 640; pass"),
        (array(1, 128, 2, 64), {"bias": [[0.0]]}, "H100", "dense bias; give ALiBi as"),
        (array(1, 128, 2, 64), {"mask": [[[True]]] * 2}, "H100", "; say what it hides with"),
        (
            array(1, 128, 2, 64),
            {"mask": masks.from_function(lambda q, k: jnp.sin(q - k) > 0)},
            "H100",
            "can't lower the mask's float32 sin of a query and a key together; compute",
        ),
        (
            array(1, 128, 2, 64),
            {"bias": masks.bias_from_function(lambda head, q, k: q - k)},
            "H100",
            "no bias from a function; give ALiBi as",
        ),
        (array(1, 128, 2, 64), {}, "T4", "not Tesla T4 (compute capability 7.5); pass"),
    ],
)
def test_a_fallback_warns_once_for_each_cause(told, x, options, card, said):
    def twice(x, **more):
        attend = partial(dot_product_attention, **options, **more)
        return attend(x, x, x), attend(x, x, x, is_causal=True)

    assert not told(partial(twice, implementation="xla"), x, card=card)
    (message,) = told(twice, x, card=card)
    assert said in message and message.endswith('implementation="xla" to accept it')


def test_the_cpu_never_warns():
    x = array(1, 15, 2, 4, dtype="float32")
    with warnings.catch_warnings():
        warnings.simplefilter("error", PerformanceWarning)
        attend = partial(dot_product_attention, mesh=cases.mesh(seq=2), schedule="ring")
        (record,) = charm_jax.explain(attend, x, x, x)
    assert "pad to 16" in record.warnings[0]


def test_a_flax_module_warns_at_the_users_line(told):
    attend = charm_jax.flax.attention_fn()
    layer = nnx.MultiHeadAttention(2, 8, attention_fn=attend, decode=False, rngs=nnx.Rngs(0))
    assert len(told(lambda x: layer(x), array(1, 128, 8, dtype="float32"))) == 1


@pytest.mark.parametrize("wanted", [0, 1])
def test_only_a_gradient_for_the_slopes_warns(wanted, recwarn):
    def loss(x, slopes):
        return dot_product_attention(x, x, x, alibi_slopes=slopes).sum()

    with fake_gpus.posing_as("H100"):
        jax.eval_shape(jax.grad(loss, wanted), array(1, 128, 2, 64), array(2, dtype="float32"))
    assert sum("stop_gradient(alibi_slopes)" in str(each.message) for each in recwarn) == wanted


ALL = ("data", "seq", "tensor")


@pytest.mark.parametrize(
    ("spec", "length", "options", "said"),
    [
        (ALL, 256, {}, None),
        (ALL, 256, {"batch_axis_name": ()}, "over ('data',), and then repeats its work there"),
        (ALL, 256, {"head_axis_name": ()}, "add that to head_axis_name"),
        (ALL, 256, {"axis_name": ()}, "add that to axis_name"),
        (("data", "seq", None, "tensor"), 256, {}, "shard the heads instead"),
        (("data",), 255, {}, "length 255 is no multiple of 2; pad to 256"),
        (ALL, 258, {"schedule": charm_jax.Schedule("ring", "ring", True)}, None),
        (ALL, 2, {"schedule": charm_jax.Schedule("ring", "ring", True)}, "pad to 4"),
    ],
)
def test_a_gather_warns(told, spec, length, options, said):
    x = array(2, length, 2, 64, mesh=explicit(data=2, seq=2, tensor=2), spec=spec)
    messages = told(lambda x: dot_product_attention(x, x, x, **options), x)
    assert [said in message for message in messages] == [True] * bool(said)


def test_copying_sharded_key_heads_warns(told):
    mesh = explicit(seq=1, a=2, b=2)
    query = array(1, 128, 4, 64, mesh=mesh, spec=(None, None, ("a", "b")))
    for axis, count in (("a", 1), (None, 0)):
        key = array(1, 128, 2, 64, mesh=mesh, spec=(None, None, axis))
        messages = told(lambda q, k: dot_product_attention(q, k, k), query, key)
        assert ["jnp.repeat" in message for message in messages] == [True] * count


def test_a_gather_that_the_planner_chose_does_not_warn(told):
    mesh = explicit(seq=2)
    query, key = (array(1, n, 32, 64, mesh=mesh, spec=(None, "seq")) for n in (512, 2**16))
    attend = partial(dot_product_attention, mesh=mesh)
    assert not told(attend, query, key, key)
    assert charm_jax.explain(attend, query, key, key)[0].replicated == "query"


def test_an_auto_axis_left_unnamed_warns(told):
    mesh = cases.mesh(data=2, seq=2, tensor=2)

    def attend(x, **axes):
        return dot_product_attention(x, x, x, mesh=mesh, batch_axis_name="data", **axes)

    (message,) = told(attend, array(2, 256, 2, 64))
    assert "Auto axes ('tensor',)" in message
    assert not told(partial(attend, head_axis_name=()), array(2, 256, 2, 64))


@pytest.mark.parametrize(
    ("make_mesh", "layout", "shards", "length", "said"),
    [
        (partial(explicit, seq=4), "zigzag", 4, 8, None),
        (partial(explicit, seq=4), "striped", 4, 16, None),
        (partial(explicit, seq=4), "striped", 4, 8, "a length that 16 divides"),
        (partial(explicit, seq=4), "zigzag", 2, 8, "shards is not the size of ('seq',)"),
        (partial(cases.mesh, context=4), "zigzag", 4, 8, None),
        (partial(cases.mesh, a=2, b=2), "zigzag", 2, 8, "pass axis_name"),
    ],
)
def test_reordering_warns_where_it_gathers(told, make_mesh, layout, shards, length, said):
    mesh = make_mesh()
    x = array(1, length, mesh=mesh, spec=(None, mesh.axis_names[0]))
    messages = told(lambda x: charm_jax.to_layout(x, layout, shards), x)
    assert [said in message for message in messages] == [True] * bool(said)


def test_explain_gives_the_xla_kernel_its_own_time_on_a_gpu():
    def seconds(**options):
        attend = partial(dot_product_attention, **options)
        return charm_jax.explain(attend, *[array(1, 2**15, 16, 128)] * 3)[0].forward_seconds

    jax.clear_caches()
    with fake_gpus.posing_as("H100"):
        fast = seconds(is_causal=True)
        causal, unmasked = (seconds(is_causal=x, implementation="xla") for x in (True, False))
    jax.clear_caches()
    assert 5 * fast < causal < 0.7 * unmasked
