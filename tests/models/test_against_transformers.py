"""Needs torch and transformers, and for the real models the Hugging Face hub."""

import dataclasses
import importlib.util

import charm_models
import numpy as np
import pytest
from charm_models import GPT, RotaryScaling
from models.plain_gpt import GPT2, LLAMA, mesh, random_tokens, random_weights

pytestmark = pytest.mark.slow
TEXT = "Sequence parallelism splits a long document across devices, so that each one holds"


@pytest.fixture(autouse=True)
def needs_transformers(request):
    for name in ("torch", "transformers"):
        if not importlib.util.find_spec(name):
            (pytest.fail if request.config.getoption("--no-skips") else pytest.skip)(f"no {name}")


def load(source):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return torch, transformers, model.eval().requires_grad_(False)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_gives_the_same_logits_and_greedy_tokens(name, tmp_path):
    torch, transformers, theirs = load(name)
    tokenizer = charm_models.load_tokenizer(name)
    prompt = tokenizer.encode(TEXT)
    assert prompt == transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)

    ours = charm_models.from_pretrained(name, mesh=mesh(seq=2, tensor=2))
    tokens = theirs.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
    new = charm_models.generate(ours, prompt, 16)
    assert list(new) == tokens[0, len(prompt) :].tolist()

    expected = theirs(tokens).logits.numpy()
    difference = np.abs(ours(tokens.numpy()) - expected).max()
    print(f"{name}: largest difference in a logit {difference:.1e}")
    assert difference < 1e-3

    charm_models.save_pretrained(ours, tmp_path, tokenizer)
    np.testing.assert_allclose(load(tmp_path)[2](tokens).logits, expected, rtol=0, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == prompt


@pytest.mark.parametrize(
    "config",
    [
        dataclasses.replace(LLAMA, rotary_scaling=RotaryScaling(4.0), head_dim=8),
        dataclasses.replace(LLAMA, rotary_scaling=RotaryScaling(8.0, 32), rotary_base=50.0),
        dataclasses.replace(GPT2, tied_embeddings=False),
    ],
)
def test_a_model_made_here_goes_to_transformers_and_back(config, tmp_path):
    ours, tokens = GPT(config, arrays=random_weights(config)), random_tokens(2, 23)
    charm_models.save_pretrained(ours, tmp_path / "ours")
    torch, _, theirs = load(tmp_path / "ours")
    np.testing.assert_allclose(ours(tokens), theirs(torch.tensor(tokens)).logits, atol=1e-4)
    theirs.save_pretrained(tmp_path / "theirs")
    assert charm_models.from_pretrained(tmp_path / "theirs").config == config
