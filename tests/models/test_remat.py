"""Every remat policy gives the same numbers, and the default is the fastest that fits."""

import dataclasses
import functools
import re

import jax
import numpy as np
import optax
import pytest
from charm_models import GPT, Block, Context, Trainer, add_lora, build_step, preset
from charm_models.model.footprint import Footprint
from charm_models.model.gpt import abstract_gpt
from charm_models.model.layers import tiling
from charm_models.model.layers.mlp import MLP
from charm_models.model.weights import stored_names
from charm_models.parallel import capacity
from charm_models.parallel.capacity import Memory
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.remat import POLICIES
from charm_models.training.step import with_remat_policy
from flax import nnx
from models.plain_gpt import LLAMA, assert_close, mesh, random_tokens, random_weights

CONFIG = dataclasses.replace(LLAMA, heads=8, kv_heads=4, biases=True, qk_norm=True)
TOKENS, SEGMENTS = random_tokens(1, 19), np.arange(19)[None] // 7
DGX_H100 = Memory(63_707_234_304, 233_646_220_902)


class Gated(Block):
    def __init__(self, config, *, rngs, **options):
        super().__init__(config, rngs=rngs, **options)
        self.gate = nnx.Linear(config.width, 1, rngs=rngs)

    def __call__(self, x, context):
        return super().__call__(x, context) * jax.nn.sigmoid(self.gate(x))


@functools.cache
def adapted_model():
    model = GPT(CONFIG, mesh=mesh(seq=2, tensor=2), arrays=random_weights(CONFIG), block=Gated)
    add_lora(model, 2)
    random = np.random.default_rng(2)
    adapters = {name: x for name, x in model.arrays().items() if name.endswith("lora_b")}
    assert len(adapters) == 7
    moved = {
        name: jax.device_put(0.3 * random.standard_normal(x.shape, np.float32), x.sharding)
        for name, x in adapters.items()
    }
    return stored_names.with_arrays(model, moved)


@functools.cache
def loss_and_gradients(remat):
    """Of all the weights, adapters included."""
    model = nnx.clone(adapted_model())
    model.parallel = dataclasses.replace(model.parallel, remat=remat)
    run = nnx.value_and_grad(lambda model: model.loss(TOKENS, segment_ids=SEGMENTS))
    value, gradients = nnx.jit(run)(model)
    return value, stored_names.arrays(gradients)


@pytest.mark.parametrize(
    "policy",
    [
        "recompute_attention",  # It tiles and offloads too.
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("save_all", "recompute", "tile_mlp", "offload")
        ),
    ],
)
def test_the_same_results_with_packing_lora_a_tensor_axis_and_a_users_block(policy):
    for actual, expected in zip(
        loss_and_gradients(policy), loss_and_gradients("save_matmuls"), strict=True
    ):
        assert_close(actual, expected)


def tiled_mlp(mlp, x, policy):
    """The gradient of the MLP's output matrix."""
    context = Context(remat=POLICIES[policy])
    inside = jax.shard_map(
        lambda mlp, x: mlp(mlp.parallel.vary(x), context).astype("float32"),
        mesh=mlp.parallel.mesh,
        in_specs=jax.P(),
        out_specs=jax.P("seq"),
    )
    return jax.jit(jax.grad(lambda mlp: inside(mlp, x).sum()))(mlp).down.kernel[...]


def test_many_tiles_gradients_are_summed_in_float32(monkeypatch):
    monkeypatch.setattr(tiling, "HIDDEN_AT_ONCE", LLAMA.hidden)
    mlp = MLP(LLAMA, rngs=nnx.Rngs(0), dtype="bfloat16")
    x = np.ones((1, 1024, LLAMA.width), np.float32)  # In bfloat16 the sum would stall at 256.
    assert_close(tiled_mlp(mlp, x, "tile_mlp"), tiled_mlp(mlp, x, "recompute"), 0.02)


def test_a_layer_with_a_users_own_part_runs_whole():
    class Mixing(nnx.Module):
        def __call__(self, x):
            return x.cumsum(1)[..., : LLAMA.hidden]

    mlp, x = MLP(LLAMA, rngs=nnx.Rngs(0)), np.ones((1, 8, LLAMA.width), np.float32)
    mlp.up = Mixing()
    assert_close(tiled_mlp(mlp, x, "tile_mlp"), tiled_mlp(mlp, x, "recompute"))


def having(monkeypatch, memory):
    monkeypatch.setattr(capacity, "capacity", lambda mesh: memory)


def chosen(length, shards=8, schedule="ring", **options):
    parallel = Parallelism(mesh(seq=shards), dtype="bfloat16", schedule=schedule, **options)
    return with_remat_policy(preset("llama3-8b"), parallel, 1, length).remat


def test_longer_sequences_get_leaner_policies(monkeypatch):
    having(monkeypatch, DGX_H100)
    assert [chosen(k * 1024) for k in (64, 256, 1024, 4096)] == [
        "save_matmuls",
        "recompute",
        "offload",
        "recompute_attention",
    ]
    assert [chosen(1024, remat=x) for x in (True, False, "tile_mlp")] == [
        "recompute",
        "save_all",
        "tile_mlp",
    ]


def test_a_refusal_gives_a_length_and_a_mesh_that_are_accepted(monkeypatch):
    having(monkeypatch, DGX_H100)
    with pytest.raises(ValueError, match=r"leanest.*or use the mesh seq=16$") as refusal:
        chosen(2**23)
    longest = int(re.search(r"at most ([\d,]+\d)", str(refusal.value))[1].replace(",", ""))
    assert chosen(longest) == chosen(2**23, shards=16) == "recompute_attention"
    with pytest.raises(ValueError, match=f"at most {longest:,}"):
        chosen(int(1.01 * longest))
    with pytest.raises(ValueError, match=r"policy recompute, .*leave the remat policy at auto"):
        chosen(2**21, remat=True)
    having(monkeypatch, DGX_H100._replace(host=capacity.pinned_limit()))
    with pytest.raises(ValueError, match="raise XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"):
        chosen(2**22)


def test_the_planners_schedule_gives_way_where_only_a_leaner_one_fits(monkeypatch):
    having(monkeypatch, DGX_H100)
    with pytest.raises(ValueError, match="at most") as refusal:
        chosen(2**24, schedule="auto")
    longest = int(re.search(r"at most ([\d,]+\d)", str(refusal.value))[1].replace(",", ""))
    assert longest > 5e6 and chosen(longest, schedule="auto") == "recompute_attention"
    with pytest.raises(ValueError, match="at most"):
        chosen(longest, schedule="all_gather")


def test_a_loss_chooses_as_a_step_does_and_a_trainer_counts_its_own_state(monkeypatch):
    parallel = Parallelism(mesh(seq=2))
    model, tokens = GPT(LLAMA, mesh=parallel.mesh), random_tokens(2, 64)
    needed = Footprint(abstract_gpt(LLAMA, parallel), 2, 64).under(POLICIES["save_matmuls"])

    def policy_inside(available):
        having(monkeypatch, available)
        seen = []

        def block(config, **options):
            class Spy(Block):
                def __call__(self, x, context):
                    seen.append(context.remat.name)
                    return x

            return Spy(config, **options)

        jax.eval_shape(lambda: GPT(LLAMA, mesh=parallel.mesh, block=block).loss(tokens))
        return seen[0]

    assert policy_inside(needed) == "save_matmuls"
    assert policy_inside(needed._replace(device=needed.device - 1)) == "recompute"
    assert Trainer(model, optax.sgd(1.0))._fitted(2, 64).remat == "save_matmuls"
    having(monkeypatch, Memory(1000, 1000))
    with pytest.raises(ValueError, match="a step on 2 x 64 tokens needs about"):
        Trainer(model, optax.sgd(1.0)).step(tokens)
    with pytest.raises(ValueError, match="a step on 2 x 64 tokens needs about"):
        build_step(LLAMA, parallel.mesh, batch=2, length=64)


def test_an_unknown_policy_is_named():
    with pytest.raises(ValueError, match="remat is 'all'; give True, False or one of auto, save_"):
        GPT(LLAMA, remat="all")
