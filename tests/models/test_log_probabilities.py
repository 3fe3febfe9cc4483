import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from charm_models import GPT, log_probabilities
from charm_models.model import cross_entropy
from charm_models.model.weights import stored_names
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from models.plain_gpt import LLAMA, assert_close, mesh, random_tokens, random_weights

from models import plain_gpt

RANDOM = np.random.default_rng(0)
HIDDEN, TABLE, WEIGHTS = (
    RANDOM.standard_normal(shape, np.float32) for shape in [(2, 22, 4), (5, 4), (2, 22)]
)
TARGETS = RANDOM.integers(-2, 5, (2, 22))


def with_gradients(function, weights):
    """Gives the function's result, and the gradients of its sum by `weights`."""

    def total(arguments):
        values = function(*arguments)
        return (values * weights).sum(), values

    return lambda *arguments: jax.jit(jax.grad(total, has_aux=True))(arguments)[::-1]


def by_hand(length):
    """The same in float64, at a temperature of 0.7."""
    hidden, hit = HIDDEN[:, :length].astype(float), TARGETS[:, :length, None] == np.arange(5)
    odds = np.exp(hidden @ TABLE.T / 0.7)
    p = odds / odds.sum(-1, keepdims=True)
    d_logits = (hit - p) * (WEIGHTS[:, :length] * hit.any(-1))[..., None] / 0.7
    return (np.log(p) * hit).sum(-1), (
        d_logits @ TABLE,
        np.tensordot(d_logits, hidden, [[0, 1]] * 2),
    )


@pytest.mark.parametrize(
    ("sizes", "spec", "length", "ambient"),
    [
        ({"seq": 1}, None, 22, False),
        ({"data": 2, "seq": 2}, P("data"), 21, True),
        ({"model": 2, "seq": 2, "explicit": True}, P(None, "seq"), 22, False),
        ({"data": 2, "seq": 2, "explicit": True}, P("data"), 21, True),
    ],
)
def test_values_and_gradients_of_a_users_own_states(sizes, spec, length, ambient, monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_ONCE", 20)
    grid, hidden, table = mesh(**sizes), HIDDEN[:, :length], TABLE
    if spec is not None:
        hidden = jax.device_put(hidden, NamedSharding(grid, spec))
        table = jax.device_put(table, NamedSharding(grid, P(None, "seq")))

    def function(hidden, table):
        return log_probabilities(hidden, table, TARGETS[:, :length], temperature=0.7)

    with jax.set_mesh(grid) if ambient else contextlib.nullcontext():
        found = with_gradients(function, WEIGHTS[:, :length])(hidden, table)
    assert_close(found, by_hand(length))


def test_inside_shard_map_a_replicated_tables_gradient_is_summed():
    def function(hidden, table):
        return jax.shard_map(
            lambda *arrays: log_probabilities(*arrays, temperature=0.7),
            mesh=mesh(context=2),
            in_specs=(P(None, "context"), P(), P(None, "context")),
            out_specs=P(None, "context"),
        )(hidden, table, TARGETS)

    assert_close(with_gradients(function, WEIGHTS)(HIDDEN, TABLE), by_hand(22))


def test_each_device_takes_only_its_own_tokens_and_never_holds_their_logits():
    grid, (length, vocabulary) = mesh(seq=2, model=2), (65_536, 65_536)
    hidden = jax.ShapeDtypeStruct((1, length, 8), "float32", sharding=NamedSharding(grid, P()))
    table = jax.ShapeDtypeStruct((vocabulary, 8), "float32")
    targets = jax.ShapeDtypeStruct((1, length), "int32")
    gradients = jax.grad(lambda *arrays: log_probabilities(*arrays, mesh=grid).sum(), (0, 1))
    compiled = jax.jit(gradients).lower(hidden, table, targets).compile()
    own_logits = length // 4 * vocabulary
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * own_logits / 2
    assert f'"known_trip_count":{{"n":"{own_logits >> 27}"}}' in compiled.as_text()


def test_a_traced_target_past_the_table_gives_nan():
    found = jax.jit(log_probabilities)(HIDDEN[:1, :2], TABLE, jnp.array([[4, 5]]))
    assert np.isnan(found).tolist() == [[False, True]]


def test_a_models_are_in_natural_order_and_each_document_stands_alone():
    """The mesh's axes are not in the usual order, and the tokens are few enough to be looked up in
    the table's shards."""
    tokens, weights = random_tokens(2, 13), RANDOM.standard_normal((2, 13), np.float32)
    mask, ids = np.arange(26).reshape(2, 13) != 20, np.repeat([[3, 1], [1, 3]], [5, 8], 1)

    def plain(w):
        documents = (plain_gpt.logits(LLAMA, w, part[:, :-1]) for part in np.split(tokens, [5], 1))
        log_p = [jnp.pad(jax.nn.log_softmax(x / 2), ((0, 0), (1, 0), (0, 0))) for x in documents]
        return (jnp.concatenate(log_p, 1) * jax.nn.one_hot(tokens, 37)).sum(-1) * mask

    grid = mesh(tensor=2, seq=2, explicit=True)
    graph, state = nnx.split(GPT(LLAMA, mesh=grid, arrays=random_weights(LLAMA)))
    values, (gradients,) = with_gradients(
        lambda state: nnx.merge(graph, state).log_probabilities(tokens, mask, ids, temperature=2),
        weights,
    )(state)
    wanted = with_gradients(plain, weights)(random_weights(LLAMA))
    assert_close(values, wanted[0])
    assert_close(stored_names.arrays(gradients), wanted[1][0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": HIDDEN[0]}, r"give \[batch, length, width\]"),
        ({"table": TABLE.T}, r"give \[vocabulary, 4\]"),
        ({"table": TABLE.astype("int8")}, "table is int8"),
        ({"targets": TARGETS[:, 1:]}, r"targets have shape \(2, 21\)"),
        ({"targets": TARGETS + 0.0}, "targets is float64"),
        ({"targets": TARGETS + 1}, "target 5 is past the table's 5 rows"),
        ({"temperature": -1}, "temperature is -1"),
        ({"axis_name": "seq"}, "there is no mesh"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        log_probabilities(**{"hidden": HIDDEN, "table": TABLE, "targets": TARGETS} | changes)
