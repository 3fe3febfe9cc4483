import re

import h100
import opaque_kernels
import pytest
import sass
from charm_models import ModelConfig, build_step, preset

pytestmark = pytest.mark.h100
DOCUMENTED_GIB, LLAMA_GIB = 3.6, 15.3  # The figures in docs/results/models.md.


def test_the_papers_step_runs_on_the_kernel_and_takes_the_documented_memory():
    step, state, batch = build_step(
        preset("gpt3-350m", 16_384),
        h100.mesh(2, 8),
        batch=16,
        length=16_384,
        abstract=True,
        dtype="bfloat16",
        schedule="charm",
    )
    compiled, kernels = sass.compile(step.lower(state, batch))
    print(f"{h100.memory(compiled) / 2**30:.2f} GiB a device")
    sass.assert_at_full_speed(kernels)
    assert h100.memory(compiled) / 2**30 == pytest.approx(DOCUMENTED_GIB, rel=0.05)
    assert not re.search(r"\[16,16384[,\]]", compiled.as_text()), "a device holds whole sequences"


def test_an_8b_llama_at_128k_tokens_fits_and_takes_the_documented_memory():
    config, length = preset("llama3-8b", 131_072), 131_072
    step, state, batch = build_step(
        config, h100.mesh(2, 8), batch=1, length=length, abstract=True, dtype="bfloat16"
    )
    gib = h100.memory(opaque_kernels.compile(step, state, batch)) / 2**30
    print(f"{gib:.2f} GiB a device")
    assert gib == pytest.approx(LLAMA_GIB, rel=0.05)


def test_packed_documents_and_all_three_axes_lower_to_the_kernel():
    config = ModelConfig(width=512, hidden=1024, heads=4, kv_heads=2, head_dim=128)
    mesh = h100.mesh(2, 8, {"data": 2, "seq": 2, "tensor": 4})
    options = {"packed": True, "accumulate": 2, "dtype": "bfloat16", "abstract": True}
    options["tensor_mode"] = "overlap"
    step, state, batch = build_step(config, mesh, batch=4, length=4001, **options)
    assert "mosaic_gpu" in step.lower(state, batch).as_text()
