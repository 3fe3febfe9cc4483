"""Needs torch, transformers and peft, and for the real models the Hugging Face hub."""

import dataclasses
import importlib.util

import charm_models
import numpy as np
import optax
import pytest
from charm_models import GPT, RotaryScaling, YaRN
from huggingface_hub import errors, hf_hub_download
from models.plain_gpt import GEMMA, GPT2, LLAMA, mesh, random_tokens, random_weights

pytestmark = [pytest.mark.slow, pytest.mark.pytorch]
TEXT = "Sequence parallelism splits a long document across devices, so that each one holds"


def missing(request, reason):
    (pytest.fail if request.config.getoption("--no-skips") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def needs_transformers(request):
    for name in ("torch", "transformers", "peft"):
        if not importlib.util.find_spec(name):
            missing(request, f"no {name}")


@pytest.fixture
def instruct_model(request, tmp_path_factory):
    """A folder of SmolLM2's files, so that both libraries read the same ones."""
    name, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("smollm2")
    settings = "config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map"
    for file in ("model.safetensors", *(f"{stem}.json" for stem in settings)):
        try:
            (folder / file).symlink_to(hf_hub_download(name, file))
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            missing(request, f"this hub does not serve {name}: {error}")
    return folder


def load(source):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return torch, transformers, model.eval().requires_grad_(False)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "instruct_model"])
def test_a_real_model_gives_the_same_logits_and_greedy_tokens(name, tmp_path, request):
    name = name if "/" in name else request.getfixturevalue(name)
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
        dataclasses.replace(LLAMA, rotary_scaling=YaRN(3.0, 64, 4.0, 0.5, 1.3, truncate=False)),
        dataclasses.replace(GEMMA, window_rotary_scaling=RotaryScaling(2.0)),
    ],
)
def test_a_model_made_here_goes_to_transformers_and_back(config, tmp_path):
    ours, tokens = GPT(config, arrays=random_weights(config)), random_tokens(2, 23)
    charm_models.save_pretrained(ours, tmp_path / "ours")
    torch, _, theirs = load(tmp_path / "ours")
    np.testing.assert_allclose(ours(tokens), theirs(torch.tensor(tokens)).logits, atol=1e-4)
    theirs.save_pretrained(tmp_path / "theirs")
    assert charm_models.from_pretrained(tmp_path / "theirs").config == config


def seeing_images(family):
    """A small random checkpoint with a vision encoder, as these families' real ones have."""
    import torch
    import transformers

    torch.manual_seed(0)
    text = {"vocab_size": 37, "hidden_size": 24, "intermediate_size": 20, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
    vision = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
    if family == "gemma3":
        text |= {"num_hidden_layers": 2, "sliding_window": 5, "sliding_window_pattern": 2}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    else:
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
        text |= {"num_hidden_layers": 8, "max_position_embeddings": 128}
        text |= {"rope_parameters": {"rope_theta": 50.0, "mrope_section": [1, 1, 0], **yarn}}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 12}
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 24, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    # With twice this noise, changing the weights' last bits moves Qwen3.5's own logits by 6e-4.
    for name, weight in model.requires_grad_(False).named_parameters():
        weight += 0.15 * torch.randn_like(weight) - 3 * name.endswith("A_log")  # A long memory.
    return model


def test_qwen3_5_gives_the_same_logits_packed_and_not_and_samples_and_exports(tmp_path):
    seeing_images("qwen3_5").save_pretrained(tmp_path / "theirs")
    torch, _, theirs = load(tmp_path / "theirs")
    ours = charm_models.from_pretrained(tmp_path / "theirs", mesh=mesh(seq=2, tensor=2))
    prompt = random_tokens(1, 80)
    tokens = theirs.generate(torch.tensor(prompt), max_new_tokens=20, do_sample=False)
    assert list(charm_models.generate(ours, prompt[0], 20)) == tokens[0, 80:].tolist()
    assert len(set(tokens[0, 80:].tolist())) > 2

    lengths, expected = [30, 2, 17, 51], theirs(tokens).logits.numpy()
    alone = np.hstack([theirs(document).logits for document in tokens.split(lengths, 1)])
    packed = ours(tokens.numpy(), np.repeat(np.arange(4), lengths)[None])
    for name, difference in {
        "": ours(tokens.numpy()) - expected,
        ", packed": packed - alone,
    }.items():
        print(f"qwen3_5{name}: largest difference in a logit {np.abs(difference).max():.1e}")
        assert np.abs(difference).max() < 1e-3

    with pytest.warns(UserWarning, match="leaves out the original's vision encoder"):
        charm_models.save_pretrained(ours, tmp_path / "ours")
    np.testing.assert_allclose(load(tmp_path / "ours")[2](tokens).logits, expected, atol=1e-5)


WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
FAMILIES = {
    "qwen2": WINDOWS,
    "qwen3": WINDOWS,
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 11},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_past_its_window_with_yarn_loads_samples_trains_and_exports(family, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=37,
        num_hidden_layers=3,
        hidden_size=24,
        intermediate_size=20,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=64,
        rope_theta=50.0,
        rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        eos_token_id=None,
        **FAMILIES[family],
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in theirs.parameters():
        weight += 0.3 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "theirs")

    ours = charm_models.from_pretrained(tmp_path / "theirs", mesh=mesh(seq=2, tensor=2))
    assert 5 in ours.config.windows and isinstance(ours.config.rotary_scaling, YaRN)
    tokens = random_tokens(1, 40)
    tokens[0, 30:] = list(charm_models.generate(ours, tokens[0, :30], 10))
    expected = theirs(torch.tensor(tokens), labels=torch.tensor(tokens))
    difference = np.abs(ours(tokens) - expected.logits.numpy()).max()
    print(f"{family}: largest difference in a logit {difference:.1e}")
    assert difference < 1e-3
    assert tokens[0, 30:].tolist() == expected.logits[0, 29:-1].argmax(-1).tolist()

    loss = charm_models.Trainer(ours, optax.sgd(0.01)).step(tokens)["loss"]
    assert float(loss) == pytest.approx(float(expected.loss), abs=1e-4)
    charm_models.save_pretrained(ours, tmp_path / "ours")
    trained = load(tmp_path / "ours")[2](torch.tensor(tokens), labels=torch.tensor(tokens))
    np.testing.assert_allclose(ours(tokens), trained.logits, atol=1e-3)
    assert trained.loss < expected.loss
