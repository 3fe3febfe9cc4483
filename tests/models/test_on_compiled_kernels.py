"""The main job on its tuned path: the compiled Pallas kernels, under ptxrun."""

import numpy as np
import pytest
from charm_cli.main import run
from models.commands import lines, words

from charm_jax.cluster import chips

STEPS = 4
TRAIN = (
    f"train --schedule charm --dtype bfloat16 --mesh seq=4 --group-size 2 --steps {STEPS}"
    " --warmup-steps 1 --layers 1 --heads 2 --kv-heads 1 --batch 1 --length 256 --metrics"
)


@pytest.mark.ptxrun
def test_training_on_real_text_follows_the_xla_kernel(gpu, tmp_path, monkeypatch):
    assert run(words(TRAIN, tmp_path / "xla", "--implementation xla")) == 0
    assert gpu.launches == 0
    monkeypatch.setattr(chips, "describe", lambda device: chips.H100)
    assert run(words(TRAIN, tmp_path / "default")) == 0
    assert gpu.error is None
    # Each of the 4 devices has 4 tiles, in two passes.
    assert gpu.launches >= STEPS * 4 * 4 * 2

    found, expected = (
        {key: [line[key] for line in lines(tmp_path / name)] for key in ("loss", "gradient_norm")}
        for name in ("default", "xla")
    )
    assert len(found["loss"]) == STEPS
    assert found["loss"][-1] < found["loss"][0] - 0.5
    np.testing.assert_allclose(found["loss"], expected["loss"], atol=2e-3)
    np.testing.assert_allclose(found["gradient_norm"], expected["gradient_norm"], rtol=2e-3)
