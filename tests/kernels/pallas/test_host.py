"""What happens outside the GPU kernels: refusals, work lists and the table of block sizes."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tile_problems import Problem

from charm_jax.kernels.interface import Cotangent, Gradients
from charm_jax.kernels.pallas import Blocks, PallasKernel, tuning, tuning_files, work_lists


@pytest.mark.parametrize(
    ("problem", "changes", "reason"),
    [
        (Problem(dtype="float32"), {}, "not float32"),
        (Problem(), {"value": np.zeros((1, 256, 1, 64), np.float16)}, "bfloat16 and float16"),
        (Problem(value_size=580), {}, "up to 576, not 580"),
        (Problem(), {"bias": np.zeros((1, 1, 1, 1))}, "dense bias"),
        (Problem(), {"mask": np.ones((1, 1, 128, 256), bool)}, "dense mask"),
        (Problem(keys=0), {}, "empty"),
    ],
)
def test_refuses(problem, changes, reason):
    tile = problem.arrays()[0]._replace(**changes)
    assert reason in PallasKernel().refusal(tile, problem.config).reason
    with pytest.raises(ValueError, match=f"{reason}.*xla"):
        PallasKernel().forward(tile, problem.config, None)


def test_a_gradient_that_it_lacks_is_an_error():
    problem = Problem(alibi=True)
    tile, _, _, d_out, d_lse = problem.arrays()
    cotangent, sums = Cotangent(d_out, d_lse, d_lse), Gradients(slopes=tile.slopes)
    with pytest.raises(ValueError, match="slopes"):
        PallasKernel().backward(tile, problem.config, cotangent, sums)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray], ids=["known", "traced"])
@pytest.mark.parametrize(
    ("rows_are_keys", "expected"),
    [
        (False, [[2, 1, 3, 2, 0, 1], [1, 1, 2, 1, 0], [0, 1, 1, 0]]),
        (True, [[0, 1, 3, 0, 1, 2], [1, 1, 2, 1, 2], [2, 1, 1, 2]]),
    ],
)
def test_causal_work_lists_are_longest_first_with_the_diagonal_first(
    array, rows_are_keys, expected
):
    problem = Problem(queries=384, keys=384, right=0)
    tile = jax.tree.map(array, problem.arrays()[0])
    [lists] = work_lists.build(tile, problem.config, Blocks(128, 128, 2), rows_are_keys)
    assert [entries[: 3 + entries[2]] for entries in lists.tolist()] == expected


@pytest.mark.parametrize("architecture", tuning.ARCHITECTURES)
@pytest.mark.parametrize("head_size", tuning.HEAD_SIZES)
def test_the_table_is_among_the_candidates(head_size, architecture):
    for choices in tuning.candidates(head_size, architecture).values():
        assert tuning.default(head_size, architecture) in choices


def test_tuned_blocks_go_to_the_users_cache_and_override_the_table(tmp_path, monkeypatch):
    monkeypatch.delenv("CHARM_JAX_TUNING")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    packaged, untouched = tuning_files.TABLE.read_bytes(), tuning.default(128, "blackwell")
    faster = {size: replace(tuning.default(size), forward=Blocks(192, 64, 3)) for size in (64, 96)}
    for size, blocks in faster.items():
        tuning.save(blocks, size)
    assert (tuning.default(64), tuning.default(128)) == (faster[64], faster[96])
    assert tuning.default(128, "blackwell") == untouched
    assert json.loads((tmp_path / "charm-jax/tuning.json").read_text())["format"] == 1
    assert tuning_files.TABLE.read_bytes() == packaged


@pytest.mark.parametrize(
    "text", ["{", '{"format": 2}', '{"format": 1, "hopper": {"64": {"forward": {"rows": 64}}}}']
)
def test_a_damaged_file_of_tuned_blocks_is_named(tmp_path, monkeypatch, text):
    (tmp_path / "mine.json").write_text(text)
    monkeypatch.setenv("CHARM_JAX_TUNING", str(tmp_path / "mine.json"))
    with pytest.raises(ValueError, match=r"mine\.json.*remove"):
        tuning.default(64)


@pytest.mark.parametrize(
    ("blocks", "value"),
    [((100, 64, 2), "rows=100"), ((64, 32, 2), "columns=32"), ((64, 64, 0), "stages=0")],
)
def test_impossible_blocks_are_named(blocks, value):
    with pytest.raises(ValueError, match=value):
        PallasKernel(tuning=replace(tuning.default(64), forward=Blocks(*blocks)))


def test_blocks_that_only_some_kernels_take_are_named():
    with pytest.raises(ValueError, match="backward has rows=192"):
        PallasKernel(tuning=replace(tuning.default(64), backward=Blocks(192, 64, 2)))
    with pytest.raises(ValueError, match="decoding has rows=128"):
        PallasKernel(tuning=replace(tuning.default(64), decoding=Blocks(128, 64, 2)))
    fused = replace(tuning.default(64, "ampere"), backward=Blocks(128, 128, 2))
    with pytest.raises(ValueError, match="backward=None"):
        PallasKernel(tuning=fused, architecture="ampere")


def test_an_unknown_architecture_is_named():
    with pytest.raises(ValueError, match=r"'volta'.*'hopper'"):
        PallasKernel(architecture="volta")
