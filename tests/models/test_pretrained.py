import dataclasses
import json
import types

import charm_models
import jax
import ml_dtypes
import numpy as np
import pytest
from charm_models import GPT, RotaryScaling, YaRN
from charm_models.data import corpus
from charm_models.hf import export as exporting
from charm_models.hf import hub, tensor_files
from charm_models.model.weights import inventory
from models.plain_gpt import GEMMA, GPT2, LLAMA, QWEN3_5, mesh, random_weights
from models.small_tokenizers import byte_level, with_files
from safetensors.numpy import load_file, save_file


def export(folder, config=LLAMA, **fields):
    charm_models.save_pretrained(GPT(config, arrays=random_weights(config)), folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        dataclasses.replace(LLAMA, tied_embeddings=True, rotary_scaling=RotaryScaling(8.0, 16)),
        GPT2,
        dataclasses.replace(GEMMA, rotary_scaling=YaRN(4.0, 16, beta_fast=2.0)),
        dataclasses.replace(LLAMA, family="qwen2", windows=(None, 3)),
        dataclasses.replace(GPT2, heads=4, kv_heads=4, head_dim=6, tied_embeddings=False),
        dataclasses.replace(QWEN3_5, rotary_fraction=0.5),
    ],
)
def test_an_exported_model_loads_straight_into_shards(tmp_path, config):
    model = charm_models.from_pretrained(export(tmp_path, config), mesh=mesh(seq=3, tensor=2))
    assert model.config == config
    jax.tree.map(np.testing.assert_array_equal, model.arrays(), random_weights(config))
    assert model.arrays()["up"].addressable_shards[0].data.shape == (2, 8, 10)


def test_files_have_the_layout_of_transformers(tmp_path):
    llama, w = load_file(export(tmp_path / "a") / "model.safetensors"), random_weights(LLAMA)
    assert llama["model.layers.1.self_attn.k_proj.weight"][1 * 6 + 2, 5] == w["key"][1, 5, 1, 2]
    gpt2, w = load_file(export(tmp_path / "b", GPT2) / "model.safetensors"), random_weights(GPT2)
    assert gpt2["transformer.h.0.attn.c_attn.weight"][5, 48 + 8 + 2] == w["value"][0, 5, 1, 2]


def test_bfloat16_weights_in_several_files(tmp_path):
    tensors = load_file(export(tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    places = {key: f"model-{number % 2}.safetensors" for number, key in enumerate(tensors)}
    for name in set(places.values()):
        part = {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items() if places[k] == name}
        save_file(part, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for name, array in charm_models.from_pretrained(tmp_path).arrays().items():
        assert array.dtype == np.float32
        np.testing.assert_array_equal(array, random_weights(LLAMA)[name].astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        (LLAMA, {"model_type": "bert"}, "model_type 'bert' is not supported"),
        (LLAMA, {"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        (LLAMA, {"attention_bias": True}, "attention_bias = True is not supported"),
        (LLAMA, {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        (
            LLAMA,
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            "rope_scaling of rope_type 'dynamic'",
        ),
        (LLAMA, {"quantization_config": {"bits": 4}}, "quantization_config"),
        (LLAMA, {"hidden_size": "24"}, "hidden_size is '24'; give a whole number"),
        (LLAMA, {"tie_word_embeddings": "false"}, "tie_word_embeddings = 'false'"),
        (LLAMA, {"rope_scaling": {"type": "linear", "factor": 0}}, "factor is 0"),
        (LLAMA, {"model_type": "qwen3_moe"}, "model_type 'qwen3_moe'"),
        (
            LLAMA,
            {"model_type": "qwen3_5_moe"},
            "'qwen3_5_moe' is not supported, nor is any mixture",
        ),
        (LLAMA, {"model_type": "qwen3_5", "architectures": None}, "text_config is None"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        (GEMMA, {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        (GEMMA, {"layer_types": ["linear_attention"] * 2}, "'linear_attention', which is not"),
        (GPT2, {"n_head": None}, "n_head is None"),
        (LLAMA, {"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        (LLAMA, {"num_hidden_layers": 1}, "has a tensor layers.1"),
        (LLAMA, {"vocab_size": 40}, r"embed_tokens.weight has shape \(37, 24\) in place of"),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(tmp_path, config, fields, message):
    with pytest.raises(ValueError, match=message):
        charm_models.from_pretrained(export(tmp_path, config, **fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_scaling": {"factor": 2.0}}, "factor of 2.0 and no rope_type"),
        (
            {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"rope_type": "default"}},
            "base is 10,000.0 in place of 500,000.0",
        ),
    ],
)
def test_rotary_settings_that_transformers_drops_are_dropped_aloud(tmp_path, fields, message):
    with pytest.warns(UserWarning, match=message):
        assert charm_models.from_pretrained(export(tmp_path, **fields)).config == LLAMA


@pytest.mark.parametrize(
    ("config", "prefix", "others"),
    [
        (GEMMA, "language_model.model.", ["vision_tower.a", "multi_modal_projector.b"]),
        (QWEN3_5, "model.language_model.", ["model.visual.a", "mtp.layers.0.b"]),
    ],
)
def test_the_text_model_is_read_out_of_one_that_sees_images(tmp_path, config, prefix, others):
    folder = export(tmp_path / "a", config)
    text, tensors = hub.read_json(folder / "config.json"), load_file(folder / "model.safetensors")
    outer = {"model_type": config.family, "text_config": text, "eos_token_id": 7}
    (folder / "config.json").write_text(json.dumps(outer | {"vision_config": {"depth": 1}}))
    tensors = {key.replace("model.", prefix): tensor for key, tensor in tensors.items()}
    save_file(tensors | dict.fromkeys(others, np.ones(1)), folder / "model.safetensors")
    model = charm_models.from_pretrained(folder)
    assert (model.config, model.config.special_tokens.eos_token_id) == (config, 7)
    jax.tree.map(np.testing.assert_array_equal, model.arrays(), random_weights(config))
    with pytest.warns(UserWarning, match="text model alone.* leaves out the original's vision"):
        charm_models.save_pretrained(model, tmp_path / "b")
    assert hub.read_json(tmp_path / "b/config.json") == {**text, "eos_token_id": 7}
    (folder / "config.json").write_text(json.dumps(outer | {"quantization_config": {"bits": 4}}))
    with pytest.raises(ValueError, match="quantization_config"):
        charm_models.from_pretrained(folder)


def test_a_head_of_its_own_is_used_whatever_the_config_says(tmp_path):
    with pytest.warns(UserWarning, match=r"its own lm_head\.weight, which is used"):
        model = charm_models.from_pretrained(export(tmp_path, tie_word_embeddings=True))
    jax.tree.map(np.testing.assert_array_equal, model.arrays(), random_weights(LLAMA))


def test_a_field_that_is_not_applied_is_named_and_exported(tmp_path):
    fields = {"dual_chunk_attention_config": {"chunk_size": 8}, "use_cache": True}
    with pytest.warns(UserWarning, match="has dual_chunk_attention_config, which is not applied"):
        model = charm_models.from_pretrained(export(tmp_path / "a", **fields))
    charm_models.save_pretrained(model, tmp_path / "b")
    assert fields.items() <= json.loads((tmp_path / "b/config.json").read_text()).items()


@pytest.mark.parametrize("config", [LLAMA, GPT2])
def test_an_export_in_several_files_holds_one_of_them_at_a_time(tmp_path, monkeypatch, config):
    arrays, given, held = random_weights(config), [], []

    def layers(name):
        for layer in (
            arrays[name] if inventory.logical_axes(config)[name][0] == "layers" else [arrays[name]]
        ):
            given.append(layer.nbytes)
            yield layer

    def save(path, tensors, real=tensor_files.save):
        held.append(sum(given))
        given.append(-sum(tensor.nbytes for tensor in tensors.values()))
        real(path, tensors)

    monkeypatch.setattr(tensor_files, "save", save)
    exporting.write(exporting.Export(tmp_path, max_file_bytes=7000), config, layers, None)
    assert len(held) > 3 and max(held) <= 2 * 7000
    assert (tmp_path / f"model-00001-of-{len(held):05}.safetensors").is_file()
    jax.tree.map(
        np.testing.assert_array_equal, charm_models.from_pretrained(tmp_path).arrays(), arrays
    )


def test_a_large_weight_leaves_the_devices_a_layer_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "GATHERED_WHOLE", 3500)
    model = GPT(LLAMA, arrays=random_weights(LLAMA), mesh=mesh(seq=2, explicit=True))
    charm_models.save_pretrained(model, tmp_path)
    exported = charm_models.from_pretrained(tmp_path).arrays()
    jax.tree.map(np.testing.assert_array_equal, exported, random_weights(LLAMA))


def test_an_export_keeps_token_ids_and_records_an_extended_context(tmp_path):
    first, yarn = export(tmp_path / "a", bos_token_id=5, pad_token_id=0), YaRN(4.0, 2048)
    with pytest.warns(UserWarning, match="8,192 tokens are more than the 2,048"):
        charm_models.from_pretrained(first, max_length=8192)
    model = charm_models.from_pretrained(first, max_length=8192, rotary_scaling=yarn)
    charm_models.save_pretrained(model, tmp_path / "b", charm_models.Tokenizer())
    fields = json.loads((tmp_path / "b/config.json").read_text())
    names = "bos_token_id", "pad_token_id", "max_position_embeddings"
    assert [fields[name] for name in names] == [5, 0, 8192]
    assert charm_models.from_pretrained(tmp_path / "b").config.rotary_scaling == yarn


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"qk_norm": True}, "its qk_norm is True"), ({"windows": (4,)}, r"its windows is \[4, 4\]")],
)
def test_an_export_refuses_what_its_family_cannot_say(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        export(tmp_path, dataclasses.replace(LLAMA, **changes))


def test_an_export_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=1000))
    with pytest.raises(ValueError, match="MB free; make room"):
        export(tmp_path)


def test_the_hub_gets_the_revision_and_a_gate_says_to_log_in(tmp_path, monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def download(name, revision, **_):
        if revision != "v2":
            raise GatedRepoError.__new__(GatedRepoError, "401 Client Error")
        return tmp_path

    export(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert charm_models.from_pretrained("owner/mocked", revision="v2").config == LLAMA
    with pytest.raises(ValueError, match=r"owner/mocked is gated.*hf auth login"):
        charm_models.from_pretrained("owner/mocked")
    with pytest.raises(ValueError, match="is not on the hub, so it has no revision"):
        hub.at_revision(tmp_path, "v2")


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(ValueError, match="is not a folder"):
        charm_models.from_pretrained(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        charm_models.from_pretrained(tmp_path)
    path = export(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        charm_models.from_pretrained(tmp_path)


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="is not empty"):
        export(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


TEXT = "the théâtre  of the thin 🙂 things\n\nthe end\n"


@pytest.fixture
def tokenizer(tmp_path):
    """Its file asks for every text to be cut short."""
    cut = {"truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0}}
    return with_files(byte_level(), tmp_path, tokenizer=cut)


def test_a_tokenizer_goes_there_and_back(tokenizer):
    tokens = tokenizer.encode(TEXT)
    assert tokens[0] == 0
    assert len(tokens) < len(TEXT.encode())
    assert tokenizer.decode(tokens) == TEXT
    assert not any("\ufffd" in piece for piece in tokenizer.decode_stream(tokens))


def test_an_end_token_in_an_array_ends_a_document(tmp_path, tokenizer):
    np.save(tmp_path / "a.npy", [5, 6, 1, 7, 1])
    loaded = corpus.load_corpus([tmp_path / "a.npy"], tokenizer, tokenizer.vocab_size)
    assert np.flatnonzero(loaded.read(0, 5)[1]).tolist() == [0, 3]


def test_an_export_carries_its_tokenizer(tmp_path, tokenizer):
    model = GPT(LLAMA, arrays=random_weights(LLAMA))
    for name, given in {"bpe": tokenizer, "bytes": charm_models.Tokenizer()}.items():
        charm_models.save_pretrained(model, tmp_path / name, given)
        assert charm_models.load_tokenizer(tmp_path / name) == given
