"""Which tokens of a conversation are learned, whatever its shape and its template."""

import pytest

from parallelx.config.schema import DataConfig
from parallelx.data.chat import chat_tokens
from parallelx.data.examples import ExampleReader
from parallelx.data.sources import Source
from parallelx.errors import UserError
from tests.finetune.samples import CHATML, chat_tokenizer, write_rows

TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hi"), ("user", "Who?"), ("assistant", "Mé")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHAREGPT = [{"from": "human" if role == "user" else "gpt", "value": content} for role, content in TURNS[1:]]
BOTH = "Hi<|im_end|>\nMé<|im_end|>\n"


@pytest.fixture
def learned(tmp_path):
    def learned(row, template=CHATML):
        data = DataConfig(name="chat", path=str(write_rows(tmp_path / "chat.jsonl", [row])))
        (example,), tokenizer = ExampleReader(Source.for_training(data), data).examples(), chat_tokenizer(template)
        ids, labels = chat_tokens(tokenizer, example, 1000)
        if template:
            assert ids == tokenizer.apply_chat_template(example.messages)["input_ids"]
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        pieces = [bytes([token]) if token < 256 else tokenizer.decode(token).encode() for token in labels if token >= 0]
        return b"".join(pieces).decode()

    return learned


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": MESSAGES}, BOTH),
        ({"conversations": SHAREGPT, "system": "Be brief."}, BOTH),
        ({"prompt": "Who?", "completion": "Mé"}, "Mé<|im_end|>\n"),
        ({"instruction": "Who?", "input": "Say.", "output": "Mé"}, "Mé<|im_end|>\n"),
        ({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}, "Mé<|im_end|>\n"),
        ({"messages": [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]}, "Mé<|im_end|>\n"),
        ({"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]}, BOTH),
    ],
)
def test_each_shape_of_row(learned, row, expected):
    assert learned(row) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        # It marks the turns itself.
        (
            "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}."
            "{% endgeneration %}{% else %}{{ m.content }}{% endif %};{% endfor %}",
            "Hi.Mé.",
        ),
        # Only the last turn gets a thought.
        (
            CHATML.replace("{{ m.content }}", "{{ '<think/>' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
            "Hi<|im_end|><think/>Mé<|im_end|>\n",
        ),
        # The whole conversation gets an ending.
        (CHATML.replace("{% endif %}", "{% else %}<mask>{% endif %}"), "Hi<|im_end|>Mé<|im_end|>\n<mask>"),
        # It has no prompt for the assistant.
        (CHATML.partition("{% if")[0], "Hi<|im_end|>Mé<|im_end|>"),
    ],
)
def test_each_kind_of_template(learned, template, expected):
    assert learned({"messages": MESSAGES}, template) == expected


def test_without_a_template_a_completion_follows_its_prompt(learned):
    assert learned({"prompt": "2 + 2 =", "completion": " 4"}, None) == " 4<|im_end|>"
    with pytest.raises(UserError, match="no chat template"):
        learned({"messages": MESSAGES}, None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Hi"}, "no 'messages'"),
        ({"messages": MESSAGES[:2]}, "no turn of the assistant"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "message 1 has the role 'asistant'"),
        ({"messages": [{"role": "user", "content": 3}]}, "not a string. Fix message 1"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
        ({"messages": ["Hi"]}, "a list of messages"),
    ],
)
def test_a_bad_row_is_named(learned, row, message):
    with pytest.raises(UserError, match=rf"chat\.jsonl, line 1: .*{message}"):
        learned(row)


@pytest.mark.parametrize(
    ("row", "keys", "said"),
    [
        ({"instruction": "Q", "context": "C", "response": "A"}, {}, ["Q\n\nC", "A"]),
        ({"prompt": "Q", "input": "C", "response": "A"}, {}, ["Q\n\nC", "A"]),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]], "system": "S"}, {}, ["S", "q", "a", "Q", "A"]),
        ({"prompt": MESSAGES[:2], "completion": "A"}, {}, ["Be brief.", "Hi", "A"]),
        ({"chat": MESSAGES[3:]}, {"field": "chat"}, ["Who?", "Mé"]),
    ],
)
def test_no_part_of_a_prompt_is_lost(tmp_path, row, keys, said):
    data = DataConfig(name="chat", path=str(write_rows(tmp_path / "chat.jsonl", [row])), **keys)
    (example,) = ExampleReader(Source.for_training(data), data).examples()
    assert [message["content"] for message in example.messages] == said and example.learned == [len(said) - 1]
