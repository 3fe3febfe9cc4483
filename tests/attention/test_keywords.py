"""The keywords that editors complete are those of the dataclass behind the entry points."""

import dataclasses
import inspect
from typing import get_args

import pytest

from charm_jax import dot_product_attention, schedules, shard_attention
from charm_jax.attention import dimensions, dispatch, keywords
from charm_jax.attention.arguments import Arguments
from charm_jax.executor.job import Context, Operands
from charm_jax.kernels import table
from charm_jax.masks.mask import DATA_FIELDS


@pytest.mark.parametrize(
    ("entry", "typed", "inner"),
    [
        (dot_product_attention, keywords.GlobalKeywords, "on_global_arrays"),
        (shard_attention, keywords.ShardKeywords, "on_shards"),
    ],
)
def test_every_argument_is_typed_and_passed_on(entry, typed, inner, monkeypatch):
    parameters = inspect.signature(entry).parameters
    named = {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    assert named == typed.__optional_keys__ | {"return_residual"}

    monkeypatch.setattr(dispatch, inner, lambda q, k, v, given, *_: (given, None))
    assert dataclasses.asdict(entry(0, 0, 0)) == dataclasses.asdict(Arguments())
    passed = dataclasses.asdict(entry(**{name: name for name in parameters}))
    expected = set(parameters) - {"query", "key", "value", "replicated_queries", "replicated_keys"}
    assert passed == {name: name for name in expected} | {"broadcast_dropout": False}


@pytest.mark.parametrize("name", ["causal", "broadcast_dropout", "replicated_queries"])
def test_an_unknown_keyword_is_named(name):
    with pytest.raises(TypeError, match=f"dot_product_attention.*unexpected keyword.*'{name}'"):
        dot_product_attention(0, 0, 0, **{name: True})


def test_the_literals_and_the_axes_follow_their_tables():
    assert set(get_args(keywords.KernelName)) == set(table.NAMES)
    assert set(get_args(schedules.ScheduleName)) <= {"auto", *schedules.NAMED}
    trees, of_masks = {"visibility", "bias_function"}, {*DATA_FIELDS, "tables", "block_tables"}
    assert set(dimensions.TABLE) == {*Operands._fields, *Context._fields, *of_masks} - trees
