"""The step of ``charm-jax train``: `update` with AdamW, as a single jitted function."""

import dataclasses
import math
from collections.abc import Collection
from typing import Generic, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Wrapped

from charm_models.data import batches
from charm_models.model.config import ModelConfig
from charm_models.model.gpt import abstract_gpt, make_gpt
from charm_models.model.weights import inventory, stored_names
from charm_models.model.weights.stored_names import Weights
from charm_models.parallel.batch import Batch, Leaf, abstract_batch, check_batch
from charm_models.parallel.parallelism import Parallelism, ParallelKeywords
from charm_models.training.trainer import update


@dataclasses.dataclass(frozen=True)
class AdamW:
    """The rate rises linearly over ``warmup_steps``, then falls along a cosine to ``final_rate``
    times its peak at ``decay_steps``. Only matrices decay. A ``clip`` of 0 leaves gradients be."""

    learning_rate: float = 3e-4
    warmup_steps: int = 10
    decay_steps: int = 1000
    final_rate: float = 0.1
    weight_decay: float = 0.1
    clip: float = 1.0
    beta1: float = 0.9
    beta2: float = 0.95

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 1 if name.startswith("beta") else math.inf
            if not 0 <= value < limit:
                wanted = "from 0 to under 1" if limit == 1 else "from 0, and finite"
                raise ValueError(f"{name} is {value}; give a number {wanted}")

    def rate(self, done: Array) -> Array:
        """For the update that follows ``done`` others."""
        decay = max(self.decay_steps - self.warmup_steps, 1)
        rising = optax.linear_schedule(0, self.learning_rate, max(self.warmup_steps, 1))
        falling = optax.cosine_decay_schedule(self.learning_rate, decay, self.final_rate)
        return optax.join_schedules([rising, falling], [self.warmup_steps])(done + 1)

    def transformation(self, matrices: Collection[str]) -> optax.GradientTransformation:
        adamw = optax.adamw(
            self.rate,
            self.beta1,
            self.beta2,
            weight_decay=self.weight_decay,
            mask=lambda tree: {name: name in matrices for name in tree},
        )
        return optax.chain(optax.clip_by_global_norm(self.clip or math.inf), adamw)


class State(NamedTuple, Generic[Leaf]):
    """Adam's moments are kept as plain trees, so that checkpoints outlive Optax's classes.
    Under LoRA only the adapters have them."""

    step: Leaf
    weights: dict[str, Leaf]
    mu: dict[str, Leaf]
    nu: dict[str, Leaf]


Built = tuple[Wrapped, State[Leaf], Batch[Leaf]]


def abstract_state(config: ModelConfig, parallel: Parallelism) -> State[ShapeDtypeStruct]:
    moments = inventory.abstract_trained(config, parallel)
    step = ShapeDtypeStruct((), jnp.int32, sharding=parallel.sharding(P()))
    return State(step, inventory.abstract(config, parallel), moments, moments)


def initial_state(config: ModelConfig, parallel: Parallelism, start: Weights) -> State[Array]:
    shapes = abstract_state(config, parallel)._replace(weights={})
    zeros = jax.jit(
        lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
        out_shardings=_shardings(shapes),
    )
    return zeros()._replace(weights=start)


def make_step(
    config: ModelConfig, parallel: Parallelism, optimizer: AdamW, accumulate: int = 1
) -> Wrapped:
    """The jitted ``(state, batch) -> (state, metrics)``. It consumes the state that it is given."""
    transformation = optimizer.transformation(inventory.matrices(config))
    empty = abstract_gpt(config, parallel)

    def step(state: State[Array], batch: Batch[Array]) -> tuple[State[Array], dict[str, Array]]:
        model = stored_names.with_arrays(empty, state.weights)
        trained = {name: state.weights[name] for name in state.mu}
        moments = optax.tree_utils.tree_set(
            transformation.init(trained), count=state.step, mu=state.mu, nu=state.nu
        )
        trained, moments, metrics = update(
            transformation, accumulate, model, trained, moments, batch
        )
        mu, nu = (optax.tree_utils.tree_get(moments, name) for name in ("mu", "nu"))
        metrics["learning_rate"] = optimizer.rate(state.step)
        return State(state.step + 1, state.weights | trained, mu, nu), metrics

    shardings = _shardings(abstract_state(config, parallel)), parallel.sharding(P())
    return jax.jit(step, donate_argnums=0, out_shardings=shardings)


@overload
def build_step(
    config: ModelConfig,
    mesh: Mesh,
    *,
    batch: int,
    length: int,
    accumulate: int = 1,
    packed: bool = False,
    abstract: Literal[False] = False,
    **options: Unpack[ParallelKeywords],
) -> Built[Array]: ...
@overload
def build_step(
    config: ModelConfig,
    mesh: Mesh,
    *,
    batch: int,
    length: int,
    accumulate: int = 1,
    packed: bool = False,
    abstract: bool,
    **options: Unpack[ParallelKeywords],
) -> Built[Array] | Built[ShapeDtypeStruct]: ...
def build_step(
    config: ModelConfig,
    mesh: Mesh,
    *,
    batch: int,
    length: int,
    accumulate: int = 1,
    packed: bool = False,
    abstract: bool = False,
    **options: Unpack[ParallelKeywords],
) -> Built[Array] | Built[ShapeDtypeStruct]:
    """The jitted step with a fresh state and a batch of random tokens, for benchmarks::

        step, state, batch = build_step(config, mesh, batch=8, length=4096, schedule="ring")
        state, metrics = step(state, batch)

    ``options`` are those of `GPT`. With ``abstract``, state and batch are shapes alone, for
    ``step.lower(state, batch)``, and the mesh's devices need not exist.
    """
    config.check_length(length)
    parallel = Parallelism(mesh, **options)
    check_batch(parallel, batch, accumulate)
    step = make_step(config, parallel, AdamW(), accumulate)
    shapes = abstract_batch(parallel, batch, length, packed)
    if abstract:
        return step, abstract_state(config, parallel), shapes
    state = initial_state(config, parallel, make_gpt(config, parallel, seed=0).arrays())
    return step, state, batches.random_batch(shapes, parallel, length, config.vocab_size)


def _shardings(tree: State[ShapeDtypeStruct]) -> State[NamedSharding]:
    return jax.tree.map(lambda x: x.sharding, tree)
