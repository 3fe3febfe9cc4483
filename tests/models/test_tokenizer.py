import json

import pytest
from charm_models import Tokenizer
from charm_models.tokenizer.template import ChatTemplate
from charm_models.tokenizer.turns import transcribe
from models.small_tokenizers import (
    END,
    START,
    STOP,
    TEMPLATE,
    TOKENIZER_FILES,
    byte_fallback,
    byte_level,
    for_chats,
    of_case,
    with_files,
)

from models import small_templates

CHAT = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": " two ", "tool_calls": None},
    {"role": "user", "content": "two"},
    {"role": "assistant", "content": "four"},
]
EACH = "{% for m in messages %}{{ m.role }}:"
ASK = "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"


@pytest.mark.parametrize("tokenizer", [byte_level(), byte_fallback(), Tokenizer()])
def test_decoding_cuts_no_character(tokenizer):
    text = "a ภาษาไทย b 🙂🙂🙂 \ufffd"
    tokens, prompt = tokenizer.encode(text), tokenizer.encode("a ภา")
    assert tokenizer.decode(tokens) == "".join(tokenizer.decode_stream(tokens)) == text
    assert "".join(tokenizer.decode_stream(tokens[len(prompt) :], prompt)) == text[4:]


def test_a_stream_goes_on_after_a_broken_character():
    tokenizer = byte_fallback()
    tokens = tokenizer.encode("ภา")[:-2] + tokenizer.encode("b b")[1:]
    assert "".join(tokenizer.decode_stream(tokens)) == "ภ\ufffd b b"


def test_a_chat_goes_through_the_template_and_has_one_start_token():
    tokenizer = byte_level()
    tokens = tokenizer.encode_chat(CHAT[:1], add_generation_prompt=True)
    assert tokens == tokenizer.encode("<s>user: one</s>\nassistant:")
    assert (tokens.count(START), tokens.count(END)) == (1, 1)


@pytest.mark.parametrize(
    ("source", "written"),
    [
        (TEMPLATE, [" two</s>", " four</s>"]),
        (EACH + "{{ m.content }}{{ 'tool_calls' in m }}" + ASK, [" two False", "fourFalse"]),
        (
            EACH + "{{ '<t>' if loop.last and loop.index is even }}{{ m.content }}</s>" + ASK,
            [" two </s>", "<t>four</s>"],
        ),
        (EACH + "{{ m.content }}</s>" + ASK.replace(":", ":<t>"), [" two </s>", "four</s>"]),
        (
            EACH + "<b>{{ m.content }}</s>" + ASK.replace(":", ":<t>"),
            ["<b> two </s>", "<b>four</s>"],
        ),
        (
            EACH
            + "{{ m.content }}{{ '</s>' if loop.last and loop.index is even else '<e>' }}"
            + ASK,
            [" two <e>", "four</s>"],
        ),
        (EACH + "{{ m.content }};{% endfor %}\n\n\n", ["assistant: two ;", "assistant:four;\n"]),
        ("{{ messages | length }}" + TEMPLATE, [" two</s>", " four</s>"]),
        (
            EACH + "{% if loop.index is even %} {%- generation %}{{ m.content | tojson }}"
            "{% endgeneration %}{% endif %}</s>" + ASK,
            ['" two "', '"four"'],
        ),
    ],
    ids=[
        "usual",
        "no end token",
        "another last turn",
        "an opened answer",
        "opened by another tag",
        "another end",
        "blank lines at the end",
        "another beginning",
        "generation blocks",
    ],
)
def test_the_assistants_turns_are_found(source, written):
    template = ChatTemplate(source, {"eos_token": "</s>"})
    text, spans, _ = transcribe(template, CHAT, ["</s>"])
    assert [text[start:stop] for start, stop in spans] == written


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.append(1) }}", "is unsafe"),
        ("{{ raise_exception('no system role') }}", r"failed \(no system role\)"),
        ("{{ messages | length }}", "rewrites earlier turns"),
    ],
)
def test_a_template_that_cannot_serve_says_why(source, message):
    with pytest.raises(ValueError, match=message):
        transcribe(ChatTemplate(source, {}), CHAT, ["</s>"])


@pytest.mark.parametrize(("files", "text", "tokens"), TOKENIZER_FILES.values(), ids=TOKENIZER_FILES)
def test_the_files_beside_a_tokenizer_are_read_as_transformers_reads_them(
    tmp_path, files, text, tokens
):
    tokenizer = of_case(files, tmp_path)
    pieces = tokenizer.encode_pieces([text])[0]
    assert [tokenizer._backend.id_to_token(int(token)) for token in pieces] == tokens


def test_the_special_tokens_map_names_the_end_unless_the_config_lists_its_tokens(tmp_path):
    files = {"special_tokens_map": {"eos_token": {"content": "<s>"}}}
    assert with_files(byte_level(None), tmp_path, **files).end_tokens == (START,)
    files["tokenizer_config"] = {"added_tokens_decoder": {}}
    assert with_files(byte_level(None), tmp_path, **files).end_tokens == (END,)


def test_tools_take_their_own_template_and_files_come_before_the_config(tmp_path):
    def sources(tokenizer):
        return [tokenizer.chat_template({"tools": tools}).source for tools in (None, [{}])]

    listed = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    assert sources(with_files(byte_level(listed), tmp_path)) == ["A", "B"]
    (tmp_path / "chat_template.jinja").write_text("C")
    assert sources(with_files(byte_level(listed), tmp_path)) == ["C", "C"]
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("D")
    both = with_files(byte_level(listed), tmp_path)
    assert sources(both) == ["C", "D"]
    replaced = both.with_chat_template(TEMPLATE)
    assert sources(replaced) == [TEMPLATE] * 2
    assert "chat_template" not in json.loads(replaced.files["tokenizer_config.json"])


def test_the_end_of_a_turn_is_an_end_token(tmp_path):
    for source in (small_templates.QWEN, small_templates.LLAMA, small_templates.GEMMA):
        assert with_files(for_chats(source), tmp_path).end_tokens == (END, STOP)
        assert for_chats(None).with_chat_template(source).end_tokens == (END, STOP)
    assert for_chats(small_templates.MISTRAL).end_tokens == for_chats(None).end_tokens == (END,)
