"""Trains a GPT with any Optax optimiser."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from charm_jax._base.checks import whole_number
from charm_models.model import remat_choice
from charm_models.model.footprint import Footprint
from charm_models.model.gpt import GPT
from charm_models.model.inputs import Tokens
from charm_models.model.lora import trainable_params, with_params
from charm_models.model.loss import loss_and_gradients, loss_total
from charm_models.model.weights import stored_names
from charm_models.parallel.batch import Batch
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.remat import RematPolicy, pinned_policy

Metrics = dict[str, Array]


def update(
    optimizer: optax.GradientTransformation,
    accumulate: int,
    model: GPT,
    params: nnx.State,
    state: optax.OptState,
    batch: Batch[Array],
) -> tuple[nnx.State, optax.OptState, Metrics]:
    """One optimiser step on ``params``, which stand in for the model's `trainable_params`."""

    def value_fn(params: nnx.State) -> Array:
        total, count = loss_total(with_params(model, params), batch)
        return total / jax.numpy.maximum(count, 1)

    value, gradients = loss_and_gradients(with_params(model, params), batch, accumulate)
    # Line searches and some schedules ask for more than the gradients.
    updates, state = optax.with_extra_args_support(optimizer).update(
        gradients, state, params, value=value, grad=gradients, value_fn=value_fn
    )
    params = optax.apply_updates(params, updates)
    metrics = {
        "loss": value,
        "gradient_norm": optax.tree_utils.tree_norm(gradients),
        "weight_norm": optax.tree_utils.tree_norm(params),
    }
    return params, state, metrics


class Trainer:
    """The step of ``charm-jax train``, for a model and an optimiser of your own.

    It trains the model's LoRA adapters if it has any, and otherwise all its parameters. The
    optimiser sees them as `GPT.arrays` names them, and its ``state`` is sharded as they are.

    Args:
        accumulate: Gradient accumulation: takes each batch as this many microbatches.
    """

    def __init__(
        self, model: GPT, optimizer: optax.GradientTransformation, *, accumulate: int = 1
    ) -> None:
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(f"optimizer is {optimizer!r}; give one such as optax.adamw(3e-4)")
        self.model = model
        self._accumulate = accumulate = whole_number("accumulate", accumulate)
        parallel, params = model.parallel, trainable_params(model)
        self._names = set(stored_names.arrays(params))
        optimizer = _on_stored_names(optimizer)
        shardings = jax.tree.map(parallel.sharding, nnx.get_partition_spec(params))
        where, arrays = stored_names.arrays(shardings), stored_names.arrays(params)

        def like_its_weight(path: jax.tree_util.KeyPath, x: Array) -> object:
            name = getattr(path[-1], "key", "") if path else ""
            same = name in arrays and x.shape == arrays[name].shape
            return where[name] if same else parallel.sharding(P())

        of_state = jax.tree.map_with_path(like_its_weight, jax.eval_shape(optimizer.init, params))
        self.state: optax.OptState = jax.jit(optimizer.init, out_shardings=of_state)(params)
        self._options: dict[tuple[Parallelism, int, int], Parallelism] = {}
        self._update: Callable[[RematPolicy], Callable[..., Any]] = functools.cache(
            lambda policy: jax.jit(
                functools.partial(update, optimizer, accumulate),
                donate_argnums=(1, 2),
                out_shardings=(shardings, of_state, parallel.sharding(P())),
                compiler_options=policy.compiler_options,
            )
        )

    def step(
        self, tokens: Tokens, mask: Tokens | None = None, segment_ids: Tokens | None = None
    ) -> Metrics:
        """Updates the model in place, from the arguments of `GPT.loss`. Gives the ``loss``, the
        ``gradient_norm`` and the ``weight_norm``. The old weights' memory is reused, so arrays that
        were taken from the model before can't be read after."""
        params = trainable_params(self.model)
        if stored_names.arrays(params).keys() != self._names:
            raise ValueError("the model's parameters have changed; make a new Trainer")
        batch = self.model._batch(tokens, mask, segment_ids, self._accumulate)
        # The parameters are donated, so the model must not bring them in a second time.
        frozen = with_params(self.model, jax.tree.map(lambda _: None, params))
        frozen.parallel = self._fitted(*batch.tokens.shape)
        policy = pinned_policy(frozen.parallel.remat)
        assert policy is not None
        params, self.state, metrics = self._update(policy)(frozen, params, self.state, batch)
        nnx.update(self.model, params)
        return metrics

    def _fitted(self, rows: int, length: int) -> Parallelism:
        """The model's options, with a remat policy for such a batch beside this optimiser's state.
        Refuses a batch that can't fit."""
        if (key := (self.model.parallel, rows, length)) not in self._options:
            state = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(self.state))
            step = Footprint(self.model, rows // self._accumulate, length, self._accumulate, state)
            self._options[key] = remat_choice.fitted(step)
        return self._options[key]


def _on_stored_names(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Shows a user's optimiser the flat dictionary of `GPT.arrays` in place of the NNX tree, so
    that its masks and labels can pick weights by name."""
    flat, inner = stored_names.arrays, optax.with_extra_args_support(optimizer)

    def update_by_name(
        gradients: nnx.State,
        state: optax.OptState,
        params: nnx.State,
        *,
        value: Array,
        grad: nnx.State,
        value_fn: Callable[[nnx.State], Array],
    ) -> tuple[nnx.State, optax.OptState]:
        updates, state = inner.update(
            flat(gradients),
            state,
            flat(params),
            value=value,
            grad=flat(grad),
            value_fn=lambda arrays: value_fn(stored_names.with_arrays(params, arrays)),
        )
        return stored_names.with_arrays(params, updates), state

    return optax.GradientTransformationExtraArgs(
        lambda tree: inner.init(flat(tree)), update_by_name
    )
