"""Needs torch, transformers and the Hugging Face hub."""

import json

import charm_models
import pytest
from charm_cli.main import run
from charm_models.data.corpus import load_corpus
from charm_models.tokenizer.settings import CONFIG
from models.commands import words
from models.small_tokenizers import TOKENIZER_FILES, of_case
from models.test_against_transformers import (  # noqa: F401 (fixtures)
    instruct_model,
    load,
    needs_transformers,
)

pytestmark = [pytest.mark.slow, pytest.mark.pytorch]
CHATS = [
    [("user", "What is 2 + 2?"), ("assistant", "4."), ("user", "And 3?"), ("assistant", "Is 7.")],
    [("system", "Answer in Thai."), ("user", "Hello 🙂"), ("assistant", "สวัสดี\n")],
    [("system", "Be brief."), ("user", " Name a sea.\n\n  1."), ("assistant", "The Baltic.")],
]


def test_a_chat_file_has_the_same_tokens_and_loss(tmp_path, capsys, request):
    folder = request.getfixturevalue("instruct_model")
    torch, transformers, theirs = load(folder)
    coder = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))

    every, total, count = [], 0.0, 0
    for chat in chats:
        ids = coder.apply_chat_template(chat, return_dict=False)
        labels, header = [-100] * len(ids), coder.encode("<|im_start|>assistant\n")
        for start in (n + len(header) for n in range(len(ids)) if ids[n:][: len(header)] == header):
            stop = ids.index(coder.eos_token_id, start) + 1
            labels[start:stop] = ids[start:stop]
        size = len(ids) - labels.count(-100)
        total += size * theirs(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        every, count = every + ids, count + size
    del theirs

    corpus = load_corpus([path], charm_models.load_tokenizer(folder), len(coder))
    assert corpus.read(0, len(corpus))[0].tolist() == every
    assert corpus.stats.counted == count
    flags = "train --mesh seq=2 --steps 1 --batch 2 --length 80 --json --data"
    assert len(corpus.pack(80)) == 2 * 80
    assert run(words(flags, path, "--model", folder)) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    print(f"loss {loss:.6f}, and in torch {total / count:.6f}")
    assert loss == pytest.approx(total / count, abs=1e-3)


@pytest.mark.parametrize(("files", "text", "_"), TOKENIZER_FILES.values(), ids=TOKENIZER_FILES)
def test_the_files_beside_a_tokenizer_give_the_same_ids(tmp_path, files, text, _):
    import transformers

    ours = of_case(files, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | json.loads(ours.files[CONFIG])
    (tmp_path / CONFIG).write_text(json.dumps(settings))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode(text) == theirs.encode(text)
    assert ours.vocab_size == len(theirs)
