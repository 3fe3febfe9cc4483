"""The main job on its tuned path: the compiled Pallas kernels, under ptxrun."""

import codecs
import importlib

import charm_models
import jax
import numpy as np
import pytest
from charm_cli.main import run
from models.commands import lines, words

from charm_jax.cluster import chips

STEPS, RATE = 3, 3e-3
TRAIN = (
    f"train --schedule charm --dtype bfloat16 --mesh seq=4 --group-size 2 --steps {STEPS}"
    " --warmup-steps 1 --layers 1 --heads 2 --kv-heads 1 --batch 1 --length 256"
    f" --learning-rate {RATE}"
)


def train(folder, *flags):
    # The Zen of Python. The default corpus, Python's documentation, differs between versions.
    text = folder.with_name("text.txt")
    text.write_text(codecs.decode(importlib.import_module("this").s, "rot13"))
    outputs = "--data", text, "--metrics", folder.with_suffix(".jsonl"), "--export", folder
    assert run(words(TRAIN, *flags, *outputs)) == 0
    metrics = lines(folder.with_suffix(".jsonl"))
    weights = jax.tree.leaves(charm_models.from_pretrained(folder).arrays())
    return [x["loss"] for x in metrics], [x["gradient_norm"] for x in metrics], weights


@pytest.mark.ptxrun
@pytest.mark.every_jax
def test_training_on_real_text_follows_the_xla_kernel(gpu, tmp_path, monkeypatch):
    xla_losses, xla_norms, xla_weights = train(tmp_path / "xla", "--implementation xla")
    assert gpu.launches == 0
    monkeypatch.setattr(chips, "describe", lambda device: chips.H100)
    losses, norms, weights = train(tmp_path / "default")
    assert gpu.error is None
    # Each of the 4 devices has 4 tiles, in two passes.
    assert gpu.launches >= STEPS * 4 * 4 * 2

    assert len(losses) == STEPS and losses[-1] < losses[0] - 0.5
    np.testing.assert_allclose(losses, xla_losses, atol=2e-3)
    np.testing.assert_allclose(norms, xla_norms, rtol=2e-3)
    # So early, the loss hardly depends on dQ and dK. But Adam moves every weight by about the
    # learning rate a step, however small its gradient.
    gaps = [float(np.abs(x - y).mean()) for x, y in zip(weights, xla_weights, strict=True)]
    assert max(gaps) < 0.05 * RATE
