"""A LoRA run on a base model: its checkpoints of adapters alone, and its exports."""

import json
import shutil
from pathlib import Path

import charm_models
import jax
import numpy as np
import pytest
from charm_cli.main import run
from charm_models.training import checkpoints
from models.commands import lines, words
from models.plain_gpt import assert_close
from models.small_tokenizers import END, GO, STOP
from safetensors.numpy import load_file, save_file

from models import plain_gpt

FORMAT_3 = Path(__file__).with_name("checkpoint_format_3")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """The sample is a run on chats, stopped after step 2. Its base is in bfloat16, ends only with
    ``</s>``, and has one row for both chat tokens. Never write it anew."""
    copy = shutil.copytree(FORMAT_3, tmp_path_factory.mktemp("format_3") / "copy")
    flags = "train --steps 100 --config", copy / "run.toml", "--export", copy / "export"
    assert run(words(*flags)) == 0
    return copy


def test_format_3_resumes_and_holds_only_its_adapters(resumed):
    found, unbroken = lines(resumed / "metrics.jsonl")[:2], lines(resumed / "unbroken.jsonl")[2:]
    for name in ("step", "loss", "weight_norm"):
        np.testing.assert_allclose(*([line[name] for line in x] for x in (found, unbroken)), 1e-5)
    saved = json.loads((resumed / "run/100/weights/_METADATA").read_text())["tree_metadata"]
    assert len(saved) == 2 * 3 + 2 and all("lora" in key or "deltas" in key for key in saved)
    assert checkpoints.newest_record(resumed / "run").config.frozen_dtype == "bfloat16"


def test_the_tuned_model_ends_its_turn_and_its_export_says_so(resumed, capsys):
    model, chat = charm_models.from_pretrained(resumed / "export"), lines(resumed / "data.jsonl")[0]
    tokens = charm_models.load_tokenizer(resumed / "export").encode_chat(chat["messages"])
    assert tokens[-2] == STOP
    losses = jax.jit(plain_gpt.losses, static_argnums=0)(
        model.config, model.arrays(), np.array([tokens])
    )
    assert np.exp(-losses[0, -2]) > 0.9  # With its row still that of GO, at most 0.5.
    assert run(words("generate --chat --prompt Why? --json --model", resumed / "export")) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "So."
    for name in ("config.json", "generation_config.json", "adapter/generation_config.json"):
        assert json.loads((resumed / "export" / name).read_text())["eos_token_id"] == [END, STOP]


def test_the_adapter_and_the_base_add_up_to_every_export(resumed, tmp_path):
    assert (
        run(words("export --max-file-gb 1e-5 --model", resumed / "run", "--output", tmp_path)) == 0
    )
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    opened = [
        charm_models.from_pretrained(p) for p in (resumed / "run", resumed / "export", tmp_path)
    ]
    for model in opened[1:]:
        assert_close(model.arrays(), opened[0].arrays(), 1e-6)

    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(resumed / "base")
    assert (config["r"], config["lora_alpha"]) == (2, 6)
    assert config["target_modules"] == ["q_proj", "v_proj", "down_proj"]
    base, merged, adapter = (
        load_file(resumed / name / f"{stem}.safetensors")
        for name, stem in [
            ("base", "model"),
            ("export", "model"),
            ("export/adapter", "adapter_model"),
        ]
    )
    module = "model.layers.0.mlp.down_proj"
    a, b = (adapter[f"base_model.model.{module}.lora_{part}.weight"] for part in "AB")
    assert_close(base[f"{module}.weight"] + 3 * b @ a, merged[f"{module}.weight"], 1e-6)
    assert config["trainable_token_indices"]["lm_head"] == [0, GO, STOP]
    rows = adapter["base_model.model.lm_head.token_adapter.trainable_tokens_delta"]
    np.testing.assert_array_equal(rows, merged["lm_head.weight"][[0, GO, STOP]])


def test_the_base_is_checked_and_may_move(tmp_path, capsys):
    copy = shutil.copytree(FORMAT_3, tmp_path / "copy")
    moved, export = (copy / "base").rename(tmp_path / "moved"), ("export --model", copy / "run")
    with pytest.raises(ValueError, match=r"holds only LoRA adapters.* where it is now with --base"):
        charm_models.from_pretrained(copy / "run")
    assert run(words(*export, "--adapter-only --base", moved, "--output", tmp_path / "a")) == 0
    assert {path.name for path in (tmp_path / "a").glob("*.safetensors")} == {
        "adapter_model.safetensors"
    }

    tensors = load_file(moved / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][3, 3] *= 2
    save_file(tensors, moved / "model.safetensors")
    with pytest.raises(ValueError, match=r"moved is not the base model .* differ in 'up'"):
        charm_models.from_pretrained(copy / "run", base=moved)
    assert run(words(*export, "--base", moved, "--output", tmp_path / "b")) == 2
    assert "differ in 'up'" in capsys.readouterr().err
    assert not list((tmp_path / "b").iterdir())
