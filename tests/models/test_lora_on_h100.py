import json

import pytest
from charm_cli.main import run
from models.commands import words

pytestmark = [pytest.mark.h100, pytest.mark.slow]
DOCUMENTED_GB = 40.4  # The figure in docs/results/models.md.
LLAMA_70B = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128_256,
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def test_a_70b_llama_with_lora_at_32k_tokens_fits_one_node(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    flags = "--lora-rank 16 --batch 1 --length 32768 --mesh seq=8 --tokenizer bytes --json"
    assert run(words("train --dry-run --gpu h100", flags, "--model", tmp_path)) == 0
    facts = json.loads(capsys.readouterr().out)
    print(f"{facts['memory_bytes_per_device'] / 1e9:.1f} GB a device")
    assert facts["fits"] and facts["parameters"] > 70e9
    assert facts["memory_bytes_per_device"] / 1e9 == pytest.approx(DOCUMENTED_GB, rel=0.05)
