"""Trains a GPT with any Optax optimiser."""

import functools
from collections.abc import Callable

import jax
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from charm_jax._base.checks import whole_number
from charm_models.model.gpt import GPT
from charm_models.model.inputs import Tokens
from charm_models.model.loss import loss_and_gradients, loss_total
from charm_models.model.weights import inventory, stored_names
from charm_models.model.weights.stored_names import Weights
from charm_models.parallel.batch import Batch
from charm_models.parallel.params import (
    partition_spec,
)

Metrics = dict[str, Array]


def update(
    optimizer: optax.GradientTransformation,
    accumulate: int,
    model: GPT,
    trained: Weights,
    state: optax.OptState,
    batch: Batch[Array],
) -> tuple[Weights, optax.OptState, Metrics]:
    """One step for the ``trained`` weights, which take the place of the model's own."""

    def value_fn(trained: Weights) -> Array:
        total, count = loss_total(stored_names.with_arrays(model, trained), batch)
        return total / jax.numpy.maximum(count, 1)

    value, gradients = loss_and_gradients(
        stored_names.with_arrays(model, trained), batch, trained.keys(), accumulate
    )
    # Line searches and some schedules ask for more than the gradients.
    updates, state = optax.with_extra_args_support(optimizer).update(
        gradients, state, trained, value=value, grad=gradients, value_fn=value_fn
    )
    trained = optax.apply_updates(trained, updates)
    metrics = {
        "loss": value,
        "gradient_norm": optax.tree_utils.tree_norm(gradients),
        "weight_norm": optax.tree_utils.tree_norm(trained),
    }
    return trained, state, metrics


class Trainer:
    """The step of ``charm-jax train``, for a model and an optimiser of your own.

    It trains the model's LoRA adapters if it has any, and otherwise all its parameters. The
    optimiser sees them as `GPT.arrays` names them, and its ``state`` is sharded as they are.

    Args:
        accumulate: Takes each batch in this many parts, with the same result.
    """

    def __init__(
        self, model: GPT, optimizer: optax.GradientTransformation, *, accumulate: int = 1
    ) -> None:
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(f"optimizer is {optimizer!r}; give one such as optax.adamw(3e-4)")
        self.model = model
        self._accumulate = whole_number("accumulate", accumulate)
        self._names = inventory.trained(model)
        parallel, trained = model.parallel, self._trained()
        where = {name: parallel.sharding(partition_spec(model.weights[name])) for name in trained}

        def place(path: jax.tree_util.KeyPath, x: Array) -> jax.sharding.Sharding:
            name = getattr(path[-1], "key", "") if path else ""
            same = name in where and x.shape == trained[name].shape
            return where[name] if same else parallel.sharding(P())

        layout = jax.tree.map_with_path(place, jax.eval_shape(optimizer.init, trained))
        self.state: optax.OptState = jax.jit(optimizer.init, out_shardings=layout)(trained)
        self._update: Callable[..., tuple[Weights, optax.OptState, Metrics]] = jax.jit(
            functools.partial(update, optimizer, self._accumulate),
            donate_argnums=(1, 2),
            out_shardings=(where, layout, parallel.sharding(P())),
        )

    def step(
        self, tokens: Tokens, mask: Tokens | None = None, segment_ids: Tokens | None = None
    ) -> Metrics:
        """Updates the model in place, from the arguments of `GPT.loss`. Gives the ``loss``, the
        ``gradient_norm`` and the ``weight_norm``. The old weights' memory is reused, so arrays that
        were taken from the model before can't be read after."""
        if inventory.trained(self.model) != self._names:
            raise ValueError("the model's parameters have changed; make a new Trainer")
        batch = self.model._batch(tokens, mask, segment_ids, self._accumulate)
        frozen = stored_names.with_arrays(self.model, dict.fromkeys(self._names))
        trained, self.state, metrics = self._update(frozen, self._trained(), self.state, batch)
        variables: dict[str, nnx.Param] = self.model.weights
        for name, array in trained.items():
            variables[name].set_value(array)
        return metrics

    def _trained(self) -> Weights:
        arrays = self.model.arrays()
        return {name: arrays[name] for name in self._names}
