"""Models with layers of linear attention. Their files are in `test_pretrained`."""

import dataclasses

import jax
import numpy as np
import pytest
from charm_models import GPT, Block, Context, LinearAttention, ModelConfig, generate_batch
from charm_models.model.weights import inventory, stored_names
from flax import nnx
from models.plain_gpt import LLAMA, QWEN3_5, assert_close, mesh, random_tokens, random_weights

import charm_jax
from models import plain_gpt, plain_qwen3_5

WEIGHTS = {name: x - name.endswith("scale") / 2 for name, x in random_weights(QWEN3_5).items()}
TOKENS = random_tokens(1, 23)
# In zigzag on two shards, the runs start at 6, 12 and 18: in a document, just after the start of
# one, and with one. The second document is shorter than the convolution.
IDS = np.repeat([0, 1, 0, 2], [9, 2, 7, 5])[None]


def expected():
    documents = np.split(TOKENS[0], [9, 11, 18])
    return plain_gpt.mean_loss_and_gradients(QWEN3_5, WEIGHTS, *plain_gpt.each_alone(documents, 9))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"seq": 2, "tensor": 2}, {"tensor_mode": "barrier"}),
        pytest.param({"tensor": 3, "explicit": True}, {}, marks=pytest.mark.slow),  # A zero head.
        pytest.param({"seq": 2}, {"remat": "recompute_attention"}, marks=pytest.mark.slow),
    ],
)
def test_packed_documents_give_the_gradients_of_each_alone(sizes, options):
    model = GPT(QWEN3_5, mesh=mesh(**sizes), arrays=WEIGHTS, **options)
    value, gradients = nnx.jit(nnx.value_and_grad(lambda m: m.loss(TOKENS, None, IDS)))(model)
    assert_close(value, expected()[0])
    for name, gradient in stored_names.arrays(gradients).items():
        assert_close(gradient, expected()[1][name], 2e-4)


@pytest.mark.slow
def test_prompts_of_unequal_lengths_each_go_on_from_their_own_state():
    prompts = [[3, 1, 4, 1, 5, 9, 2], [9], [2, 7, 1]]
    model = GPT(QWEN3_5, mesh=mesh(seq=2, tensor=2), arrays=WEIGHTS)
    answers = generate_batch(model, prompts, 12)
    rows = np.array([(p + new + [0] * 8)[:19] for p, new in zip(prompts, answers, strict=True)])
    logits = jax.jit(plain_gpt.logits, static_argnums=0)(QWEN3_5, WEIGHTS, rows)
    for prompt, new, best in zip(prompts, answers, np.argmax(logits, -1), strict=True):
        assert new == best[len(prompt) - 1 :][:12].tolist()
        assert len(set(new)) > 2


@pytest.mark.slow
def test_the_layer_works_alone_and_starts_again_with_each_run_of_an_id():
    layer = LinearAttention(QWEN3_5, rngs=nnx.Rngs(0), mesh=mesh(seq=2))
    x = 9 * np.random.default_rng(0).normal(size=(1, 8, 24)).astype("f4")
    ids, order = np.array([[0, 0, 0, 1, 0, 0, 0, 0]]), charm_jax.positions(8, "striped", 2)
    found = layer(x[:, order], Context(segment_ids=ids[:, order], layout="striped"))
    weights = {n.removesuffix(".kernel"): w for n, w in stored_names.arrays(layer).items()}
    alone = jax.jit(plain_qwen3_5.delta_net, static_argnums=0)(
        QWEN3_5, jax.device_get(weights), x.reshape(2, 4, 24)
    )
    found, counted = np.array(found)[0, np.argsort(order)], np.arange(8) != 3
    assert_close(found[counted], np.reshape(alone, (8, 24))[counted])


def test_flops_count_each_type_of_layer():
    shapes, config = inventory.shapes(QWEN3_5), QWEN3_5
    matrices = sum(np.prod(shapes[name]) for name in inventory.matrices(config) - {"embedding"})
    softmax, linear = 2 * 6 * 100 * 4 * 16, 4 * 18 * 4 * 6 * 5
    assert config.flops_per_token(100) == 6 * matrices + softmax + linear


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ModelConfig(layer_types="attention"), "give a tuple of 'attention' and"),
        (lambda: ModelConfig(linear_heads=3), "linear_key_heads that divides 3"),
        (lambda: ModelConfig("qwen3_5", head_dim=12), "is 3 of a head's 12 channels"),
        (lambda: ModelConfig("gpt2", rotary_fraction=0.5), "drop rotary_fraction"),
        (lambda: Block(QWEN3_5, rngs=nnx.Rngs(0)), r"give it config\.with_only"),
        (
            lambda: dataclasses.replace(LLAMA, lora_rank=2, lora_targets=["in_proj_z"]),
            "no output_gate",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
