import re

import h100
import opaque_kernels
import pytest
import step_table
from charm_cli.train.program import compiled_memory
from charm_models import ModelConfig, build_step, preset
from charm_models.parallel.capacity import capacity

pytestmark = pytest.mark.h100
GPT3_GIB, LLAMA_GIB = 8.9, 33.2  # The figures in docs/results/step.md.


def test_the_papers_step_keeps_its_budget():
    step = step_table.compile_step(step_table.CASES["gpt3-auto"])
    column = step.column()
    assert column["MFU, %"] >= 28
    assert column["GiB a device"] == pytest.approx(GPT3_GIB, rel=0.05)
    assert not re.search(r"\[16,16384[,\]]", step.hlo), "a device holds whole sequences"


def test_an_8b_llama_at_128k_tokens_keeps_its_budget():
    column = step_table.compile_step(step_table.CASES["llama-packed"]).column()
    assert column[step_table.BESIDE] <= 250
    assert column["GiB a device"] == pytest.approx(LLAMA_GIB, rel=0.05)


def test_an_8b_llama_at_4m_tokens_fits_one_node():
    length, mesh = 2**22, h100.mesh(1, 8)
    options = {"batch": 1, "length": length, "abstract": True, "dtype": "bfloat16"}
    step = build_step(preset("llama3-8b", length), mesh, **options)
    used = compiled_memory(opaque_kernels.compile(*step))
    assert used.fits(capacity(mesh)) and 0 < 8 * used.host <= 1.9e12


def test_packed_documents_and_all_three_axes_lower_to_the_kernel():
    config = ModelConfig(width=512, hidden=1024, heads=4, kv_heads=2, head_dim=128)
    mesh = h100.mesh(2, 8, {"data": 2, "seq": 2, "tensor": 4})
    options = {"packed": True, "accumulate": 2, "dtype": "bfloat16", "abstract": True}
    options["tensor_mode"] = "overlap"
    step, state, batch = build_step(config, mesh, batch=4, length=4001, **options)
    assert "mosaic_gpu" in step.lower(state, batch).as_text()
