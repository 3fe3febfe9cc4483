"""Needs torch, transformers and peft."""

import dataclasses
import shutil

import charm_models
import numpy as np
import pytest
from charm_cli.main import run
from charm_models import GPT
from charm_models.model.weights import stored_names
from models.commands import words
from models.plain_gpt import GEMMA, GPT2, LLAMA, random_tokens, random_weights
from models.small_tokenizers import STOP
from models.test_against_transformers import (
    load,
    needs_transformers,  # noqa: F401 (a fixture)
    seeing_images,
)
from models.test_lora_runs import FORMAT_3

pytestmark = [pytest.mark.slow, pytest.mark.pytorch]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA, {}),
        (LLAMA, {"alpha": 7, "targets": ["q_proj", "down"], "tokens": [3, 30]}),
        (GEMMA, {"alpha": 0.5, "tokens": [3, 30]}),
        (dataclasses.replace(LLAMA, family="qwen2"), {"targets": ["key"]}),
        (GPT2, {"alpha": 6, "tokens": [3, 30]}),
        (GPT2, {"targets": ["query", "value", "down"]}),
        ("qwen3_5", {"alpha": 1, "tokens": [3, 30]}),
        ("gemma3", {"tokens": [3, 30]}),
    ],
)
@pytest.mark.filterwarnings("ignore:the export is the text model alone")
def test_peft_gives_our_logits_from_the_adapter_and_the_base(tmp_path, config, options):
    import peft

    if isinstance(config, str):
        seeing_images(config).save_pretrained(tmp_path / "base")
        ours = charm_models.from_pretrained(tmp_path / "base")
    else:
        ours = GPT(config, arrays=random_weights(config))
        charm_models.save_pretrained(ours, tmp_path / "base")
    frozen, random = ours.arrays().keys(), np.random.default_rng(0)
    charm_models.add_lora(ours, 3, **options)
    variables = stored_names.variables(ours)
    for name in variables.keys() - frozen:
        weight = variables[name]
        weight.set_value(weight[...] + random.normal(0, 0.2, weight.shape).astype("f4"))
    charm_models.save_pretrained(ours, tmp_path / "tuned", base_model=str(tmp_path / "base"))

    tokens = np.hstack([random_tokens(2, 20), [[3, 30, 1]] * 2])
    torch, _, merged = load(tmp_path / "tuned")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "tuned/adapter").eval()
    expected = ours(tokens)
    for theirs in (merged, adapted):
        difference = np.abs(theirs(torch.tensor(tokens)).logits.numpy() - expected).max()
        print(f"largest difference in a logit {difference:.1e}")
        assert difference < 1e-3
    with adapted.disable_adapter():
        assert np.abs(adapted(torch.tensor(tokens)).logits.detach().numpy() - expected).max() > 0.1


def test_transformers_stops_a_tuned_base_model_at_the_end_of_its_turn(tmp_path):
    copy = shutil.copytree(FORMAT_3, tmp_path / "copy")
    assert run(words("train --steps 100 --config", copy / "run.toml")) == 0
    assert (
        run(words("export --max-file-gb 1e-5 --model", copy / "run", "--output", copy / "out")) == 0
    )
    _, transformers, merged = load(copy / "out")
    coder = transformers.AutoTokenizer.from_pretrained(copy / "out")
    chat = [{"role": "user", "content": "Why?"}]
    prompt = coder.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    # With an adapter alone, transformers takes the base's settings unless it is given others.
    stops = {
        "generation_config": transformers.GenerationConfig.from_pretrained(copy / "out/adapter")
    }
    for model, options in [(merged, {}), (load(copy / "out/adapter")[2], stops)]:
        new = model.generate(**prompt, max_new_tokens=20, **options)[
            0, len(prompt["input_ids"][0]) :
        ]
        assert new.tolist() == [*coder.encode("So.", add_special_tokens=False), STOP]
