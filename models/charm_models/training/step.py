"""The step of ``charm-jax train``: `update` with AdamW, as a single jitted function."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Generic, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, ShapeDtypeStruct
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.stages import Wrapped

from charm_models.data import batches
from charm_models.model import remat_choice
from charm_models.model.config import ModelConfig
from charm_models.model.footprint import Footprint
from charm_models.model.gpt import GPT, abstract_gpt, make_gpt
from charm_models.model.lora import trainable_params, with_params
from charm_models.model.weights import stored_names
from charm_models.model.weights.stored_names import NamedArrays
from charm_models.parallel.batch import Batch, Leaf, abstract_batch, check_batch
from charm_models.parallel.parallelism import Parallelism, ParallelKeywords
from charm_models.parallel.params import is_variable, param_spec
from charm_models.parallel.remat import RECOMPUTE, pinned_policy
from charm_models.training.trainer import update


@dataclasses.dataclass(frozen=True)
class AdamW:
    """AdamW with gradient clipping, a linear warm-up and a cosine decay.

    The learning rate peaks after ``warmup_steps``, and falls to ``final_rate`` times the peak at
    ``decay_steps``. Biases and norms have no weight decay. A ``clip`` of 0 turns clipping off.
    """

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

    def learning_rate_at(self, done: Array) -> Array:
        """The learning rate of the next update, after ``done`` updates."""
        decay = max(self.decay_steps - self.warmup_steps, 1)
        rising = optax.linear_schedule(0, self.learning_rate, max(self.warmup_steps, 1))
        falling = optax.cosine_decay_schedule(self.learning_rate, decay, self.final_rate)
        return optax.join_schedules([rising, falling], [self.warmup_steps])(done + 1)

    def transformation(self) -> optax.GradientTransformation:
        adamw = optax.adamw(
            self.learning_rate_at,
            self.beta1,
            self.beta2,
            weight_decay=self.weight_decay,
            mask=lambda params: jax.tree.map(_decays, params, is_leaf=is_variable),
        )
        return optax.chain(optax.clip_by_global_norm(self.clip or math.inf), adamw)


def _decays(weight: nnx.Variable) -> bool:
    return (spec := param_spec(weight)) is not None and spec.kind != "vector"


class State(NamedTuple, Generic[Leaf]):
    """What a step reads and writes: the count of steps done, the model, and Adam's two moments.

    ``mu`` and ``nu`` have the structure of the model's `trainable_params`. They are kept outside
    Optax's state classes, so that checkpoints don't depend on those.
    """

    step: Leaf
    model: GPT
    mu: nnx.State
    nu: nnx.State

    def stored_trees(self) -> dict[str, NamedArrays]:
        """The arrays as a checkpoint holds them."""
        trees = {"weights": self.model, "mu": self.mu, "nu": self.nu}
        return {name: stored_names.arrays(tree) for name, tree in trees.items()}


Built = tuple[Wrapped, State[Leaf], Batch[Leaf]]


def abstract_state(config: ModelConfig, parallel: Parallelism) -> State[ShapeDtypeStruct]:
    """The state's shapes and shardings, with no arrays."""
    model = abstract_gpt(config, parallel)
    step = ShapeDtypeStruct((), jnp.int32, sharding=parallel.sharding(P()))
    return State(step, model, trainable_params(model), trainable_params(model))


def initial_state(model: GPT) -> State[Array]:
    """The state before the first step, with moments of zero."""
    abstract = abstract_state(model.config, model.parallel)
    shapes = abstract.step, abstract.mu, abstract.nu
    step, mu, nu = jax.jit(
        lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
        out_shardings=_shardings(shapes),
    )()
    return State(step, model, mu, nu)


def restored_state(
    config: ModelConfig, parallel: Parallelism, step: int, trees: Mapping[str, NamedArrays]
) -> State[Array]:
    """The inverse of `State.stored_trees`, for a checkpoint of ``step``."""
    model = make_gpt(config, parallel, trees["weights"])
    mu, nu = (stored_names.with_arrays(trainable_params(model), trees[n]) for n in ("mu", "nu"))
    return State(jax.device_put(np.int32(step), parallel.sharding(P())), model, mu, nu)


def with_remat_policy(
    config: ModelConfig,
    parallel: Parallelism,
    batch: int,
    length: int,
    accumulate: int = 1,
    only_compiled: bool = False,
) -> Parallelism:
    """``parallel``, with the remat policy that such a step takes. Refuses a step that can't fit.

    One that is ``only_compiled`` may have any pinned policy, to learn how much that would need.
    """
    step = Footprint(abstract_gpt(config, parallel), batch // accumulate, length, accumulate)
    return remat_choice.fitted(step, refuses=not only_compiled or parallel.remat == "auto")


def make_step(
    config: ModelConfig, parallel: Parallelism, optimizer: AdamW, accumulate: int = 1
) -> Wrapped:
    """The jitted ``(state, batch) -> (state, metrics)``. The state that it is given is donated."""
    transformation = optimizer.transformation()

    def step(state: State[Array], batch: Batch[Array]) -> tuple[State[Array], dict[str, Array]]:
        params = trainable_params(state.model)
        moments = optax.tree_utils.tree_set(
            transformation.init(params), count=state.step, mu=state.mu, nu=state.nu
        )
        params, moments, metrics = update(
            transformation, accumulate, state.model, params, moments, batch
        )
        mu, nu = (optax.tree_utils.tree_get(moments, name) for name in ("mu", "nu"))
        metrics["learning_rate"] = optimizer.learning_rate_at(state.step)
        return State(state.step + 1, with_params(state.model, params), mu, nu), metrics

    shardings = _shardings(abstract_state(config, parallel)), parallel.sharding(P())
    options = (pinned_policy(parallel.remat) or RECOMPUTE).compiler_options
    return jax.jit(step, donate_argnums=0, out_shardings=shardings, compiler_options=options)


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
    parallel = with_remat_policy(config, parallel, batch, length, accumulate, abstract)
    step = make_step(config, parallel, AdamW(), accumulate)
    shapes = abstract_batch(parallel, batch, length, packed)
    if abstract:
        return step, abstract_state(config, parallel), shapes
    state = initial_state(make_gpt(config, parallel, seed=0))
    return step, state, batches.random_batch(shapes, parallel, length, config.vocab_size)


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)
