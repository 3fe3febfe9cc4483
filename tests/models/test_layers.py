"""The modules as a Flax user takes them: alone, extended, and with adapters."""

import dataclasses

import charm_models
import jax
import numpy as np
import optax
import pytest
from charm_models import GPT, MLP, Attention, Block, Context, Norm, Trainer
from charm_models.model.weights import stored_names
from flax import nnx
from models.plain_gpt import GEMMA, LLAMA, assert_close, mesh, random_tokens, random_weights

import charm_jax
from models import plain_gpt

TOKENS = random_tokens(3, 11)


class Gated(Block):
    """A new kind of layer: Flax's own linear layer gates the block's result."""

    def __init__(self, config, *, rngs, **options):
        super().__init__(config, rngs=rngs, **options)
        self.gate = nnx.Linear(config.width, config.width, rngs=rngs)

    def __call__(self, x, context):
        return super().__call__(x, context) * jax.nn.sigmoid(self.gate(x))


@pytest.mark.slow
def test_a_new_kind_of_layer_trains_as_its_blocks_do_one_by_one(tmp_path):
    options = {"mesh": mesh(seq=2, tensor=2), "tensor_mode": "overlap", "block": Gated}
    model = GPT(LLAMA, arrays=random_weights(LLAMA), **options)
    before = jax.device_get(model.arrays())
    assert not np.array_equal(*before["blocks.gate.kernel"])
    one = GPT(LLAMA, arrays=before, block=Gated)

    def loss(arrays):
        x, last = arrays["embedding"][TOKENS[:, :-1]], stored_names.with_arrays(one, arrays)
        for n in range(LLAMA.layers):
            block = nnx.eval_shape(lambda: Gated(LLAMA, rngs=nnx.Rngs(0)))
            layer = {k: v[n] for k, v in stored_names.arrays(last.blocks).items()}
            x = stored_names.with_arrays(block, layer)(x, Context())
        logits = last.final_norm(x) @ arrays["unembedding"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()

    value, gradients = jax.jit(jax.value_and_grad(loss))(before)
    trainer = Trainer(model, optax.sgd(1.0, momentum=0.5), accumulate=2)
    assert_close(trainer.step(TOKENS)["loss"], value)
    assert_close({name: before[name] - x for name, x in model.arrays().items()}, gradients)
    assert trainer.state[0].trace["up"].sharding == model.arrays()["up"].sharding
    with pytest.raises(ValueError, match="no layer like this model's blocks;"):
        charm_models.save_pretrained(model, tmp_path)


def test_a_trainer_is_in_auto_mode_unless_told():
    """On a CPU, auto takes plain collectives where overlap takes a ring of permutes."""

    def traced(**options):
        model = GPT(LLAMA, mesh=mesh(tensor=2), arrays=random_weights(LLAMA), **options)
        return jax.make_jaxpr(Trainer(model, optax.sgd(1.0)).model.loss)(TOKENS), model.parallel

    jaxpr, parallel = traced()
    assert parallel.tensor_mode == "auto"
    assert "ppermute" not in str(jaxpr)
    assert "ppermute" in str(traced(tensor_mode="overlap")[0])


def test_layers_work_alone_on_global_arrays_of_any_size():
    class Mine(nnx.Module):
        def __init__(self, **options):
            arguments = {"rngs": nnx.Rngs(0), **options}
            self.norm, self.mlp = Norm(GEMMA, **arguments), MLP(GEMMA, **arguments)
            self.attention = Attention(GEMMA, **arguments)

        def __call__(self, x, context):
            return self.mlp(self.norm(self.attention(x, context)))

    x, ids = np.random.default_rng(0).normal(size=(3, 11, 24)).astype("f4"), TOKENS.cumsum(1) // 99
    wanted = nnx.jit(Mine.__call__)(Mine(), x, Context(segment_ids=ids))
    with jax.set_mesh(mesh(data=2, seq=2, tensor=2, explicit=True)):
        mine = Mine(tensor_mode="barrier")
        assert nnx.get_partition_spec(mine).mlp.up.kernel.get_value() == jax.P(
            ("data", "seq"), "tensor"
        )
        assert mine.mlp.up.kernel[...].addressable_shards[0].data.shape == (6, 10)
        assert_close(nnx.jit(Mine.__call__)(mine, x, Context(segment_ids=ids)), wanted)


def test_attention_alone_takes_its_positions_from_the_layout():
    attention = Attention(LLAMA, rngs=nnx.Rngs(0), mesh=mesh(seq=2))
    x = 9 * np.random.default_rng(0).normal(size=(1, 8, 24)).astype("f4")
    order = np.asarray(charm_jax.positions(8, "zigzag", 2))
    assert_close(attention(x[:, order], Context(layout="zigzag")), np.array(attention(x))[:, order])


def test_lora_trains_only_its_adapters_and_merges():
    arrays = random_weights(LLAMA)
    grid = mesh(tensor=3, explicit=True)  # It divides neither the heads nor the hidden units.
    model = GPT(LLAMA, mesh=grid, arrays=arrays, tensor_mode="barrier")
    targets = "q_proj", "value", "out", "up", "down"
    charm_models.add_lora(model, 2, alpha=5, targets=targets, tokens=[30, 4])
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == 2 * 5 + 2
    plain = jax.jit(lambda w: plain_gpt.losses(LLAMA, w, TOKENS).mean())
    trainer = Trainer(model, optax.adam(0.003))
    assert_close(trainer.step(TOKENS)["loss"], plain(arrays))
    jax.tree.map(np.testing.assert_array_equal, {k: model.arrays()[k] for k in arrays}, arrays)
    merged = nnx.clone(model)
    charm_models.merge_lora(merged)
    assert merged.config == LLAMA
    assert merged.arrays()["up"].sharding == model.arrays()["up"].sharding
    moved = {k: np.asarray(x) != arrays[k] for k, x in merged.arrays().items()}
    tables = {"embedding", "unembedding"}
    assert {k for k in moved if moved[k].any()} == {"query", *targets[1:], *tables}
    assert np.flatnonzero(moved["unembedding"].any(1)).tolist() == [4, 30]
    after = plain(jax.device_get(merged.arrays()))
    assert_close(trainer.step(TOKENS)["loss"], after)
    assert after < plain(arrays) - 0.01


class Dropping(Block):
    def __init__(self, config, *, rngs, **options):
        super().__init__(config, rngs=rngs, **options)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, context):
        return self.dropout(x)


def with_one_unstacked(model):
    model.blocks.extra = nnx.Linear(24, 24, rngs=nnx.Rngs(0))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda gpt: gpt(block=Dropping)(TOKENS), "Dropping changed one of its variables"),
        (lambda gpt: with_one_unstacked(gpt())(TOKENS), r"extra\.bias has shape \(24,\)"),
        (lambda gpt: gpt().blocks(np.zeros((1, 4, 24))), "stacked"),
        (lambda gpt: gpt().blocks.mlp(np.zeros((4, 24))), r"give \[batch, length, 24\]"),
        (lambda gpt: MLP(LLAMA, rngs=nnx.Rngs(0), layout="zigzag"), r"Context\(layout="),
        (lambda gpt: charm_models.add_lora(gpt(), 25), "rank of 25 is not low"),
        (lambda gpt: charm_models.add_lora(gpt(), 2, tokens=[37]), "lora_tokens is 37"),
        (lambda gpt: charm_models.add_lora(gpt().blocks.mlp, 2, targets=["key"]), "has no key"),
        (lambda gpt: dataclasses.replace(LLAMA, lora_alpha=2), "no use without a lora_rank"),
        (lambda gpt: GPT(dataclasses.replace(LLAMA, lora_rank=0)), "lora_rank is 0"),
        (lambda gpt: Trainer(gpt(), optax.adam), "give one such as optax"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(lambda **options: GPT(LLAMA, arrays=random_weights(LLAMA), **options))
