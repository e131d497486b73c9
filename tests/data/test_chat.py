"""Which tokens of a conversation are learned, whatever its shape and its template. They stand between « and »."""

import itertools
import json
import re

import datasets
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from parallelx.config.schema import DataConfig
from parallelx.data.chat.encoder import ChatEncoder
from parallelx.data.chat.turns import Span, Turns
from parallelx.data.examples import ExampleReader
from parallelx.data.sources import Source
from parallelx.data.tokenizer import stop_token_ids
from parallelx.errors import UserError
from tests.finetune.samples import chat_tokenizer, write_rows

END = "<|im_end|>"
CALLS = "{% for c in m.tool_calls %}@{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
THOUGHT = "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"


def template(turn="{{ m.content }}" + CALLS + END, header="[{{ m.role }}]", prompt="[assistant]", top=""):
    opening = "{% if add_generation_prompt %}" + prompt + "{% endif %}" if prompt is not None else ""
    return top + "{% for m in messages %}" + header + turn + "{% endfor %}" + opening


FULL = template(THOUGHT + "{{ m.content }}" + CALLS + END, top="{{ tools | tojson if tools }}{{ mood }}")


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(arguments, name="f", content=None):
    return says("assistant", content, tool_calls=[{"function": {"name": name, "arguments": arguments}}])


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


ASK, REPLY, RESULT = says("user", "Q"), says("assistant", "Mé"), says("tool", "9")
TWICE = [ASK, says("assistant", "A"), ASK, REPLY]
ONE = f"[user]Q{END}[assistant]«Mé{END}»"
BOTH = f"[user]Q{END}[assistant]«A{END}»{ONE}"
SECOND = f"[user]Q{END}[assistant]A{END}{ONE}"
CALLED = f'[user]Q{END}[assistant]«@f{{"n": 1}}{END}»'
TOOL = {"type": "function", "function": {"name": "f", "description": "Finds"}}


def examples_in(path, **keys):
    data = DataConfig(name="chat", path=str(path), **keys)
    return list(ExampleReader(Source.for_training(data), data).examples())


def encoder_for(tokenizer, stops=()):
    own = GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(list(stops)))
    return ChatEncoder(tokenizer, stop_token_ids(tokenizer, own, learns_turns=True))


def shown(example, tokenizer, stops=(), length=1000):
    ids, labels = encoder_for(tokenizer, stops).encode(example, length)
    text = ""
    for is_target, run in itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100):
        text += ("«{}»" if is_target else "{}").format(tokenizer.decode([pair[is_target] for pair in run]))
    return text


@pytest.fixture
def show(tmp_path):
    def show(row, source=FULL, *, stops=(), length=1000, **keys):
        row = {"messages": row} if isinstance(row, list) else row
        (example,) = examples_in(write_rows(tmp_path / "chat.jsonl", [row]), **keys)
        tokenizer = chat_tokenizer(source)
        tokenizer.add_tokens(["<user>", "<tool>", "<done>", "<pause>"], special_tokens=True)
        return shown(example, tokenizer, stops, length)

    return show


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (TWICE, BOTH),
        ([*TWICE, ASK], BOTH),
        ({"messages": json.dumps(TWICE)}, BOTH),
        ({"messages": TWICE, "tools": "null"}, BOTH),
        ({"messages": [json.dumps(message) for message in TWICE]}, BOTH),
        ({"messages": {"role": ["user", "assistant"], "content": ["Q", "Mé"]}}, ONE),
        (sharegpt(("human", "Q"), ("gpt", "Mé")) | {"system": "S"}, f"[system]S{END}{ONE}"),
        ({"prompt": "Q", "completion": "Mé"}, ONE),
        ({"prompt": TWICE[:3], "completion": TWICE[3:]}, SECOND),
        ({"prompt": TWICE[:3], "response": "Mé"}, SECOND),
        ({"instruction": "P", "input": "Q", "output": "Mé"}, ONE.replace("Q", "P\n\nQ")),
        ({"instruction": "P", "context": "Q", "response": "Mé"}, ONE.replace("Q", "P\n\nQ")),
        ({"instruction": "Q", "input": "", "output": "Mé", "history": [["Q", "A"]]}, BOTH),
        ([ASK, says("assistant", [{"type": "text", "text": "M"}, {"type": "output_text", "text": "é"}])], ONE),
        ([ASK, says("assistant", None, refusal="Mé")], ONE),
        ([says("user", ""), says("assistant", "")], f"[user]{END}[assistant]«{END}»"),
        ([REPLY, ASK, REPLY], f"[assistant]«Mé{END}»{ONE}"),
        ([ASK, REPLY, REPLY], f"{ONE}[assistant]«Mé{END}»"),
        ([ASK, says("assistant", f"Mé{END}")], ONE + END),
        ({"messages": [ASK, REPLY], "chat_template_kwargs": {"mood": "calm"}}, f"calm{ONE}"),
        # Reasoning
        *(
            ([ASK, REPLY | {name: "So"}], ONE.replace("«", "«(So)"))
            for name in ("reasoning_content", "reasoning", "thinking")
        ),
        ([ASK, says("assistant", [{"type": "thinking", "thinking": "So"}, "Mé"])], ONE.replace("«", "«(So)")),
        # Calls and tools
        ([ASK, calls({"n": 1})], CALLED),
        ([ASK, calls('{"n":1}')], CALLED),
        ([ASK, calls({"n": None})], CALLED.replace("1", "null")),
        ([ASK | {"tool_calls": None}, calls({"n": 1, "of_another_row": None})], CALLED),
        ([ASK, says("assistant", None, function_call={"name": "f", "arguments": '{"n": 1}'})], CALLED),
        ([ASK, says("assistant", "", tool_calls='[{"name": "f", "arguments": {"n": 1}}]')], CALLED),
        ([ASK, says("assistant", "", tool_calls={"name": ["f"], "arguments": ['{"n": 1}']})], CALLED),
        (
            sharegpt(
                ("human", "Q"),
                ("function_call", '{"name": "f", "arguments": {"n": 1}}'),
                ("observation", {"m": 9}),
                ("gpt", "Mé"),
            ),
            f'{CALLED}[tool]{{"m": 9}}{END}[assistant]«Mé{END}»',
        ),
        ({"messages": [ASK, REPLY], "tools": json.dumps([TOOL])}, json.dumps([TOOL]) + ONE),
        ({"messages": [ASK, REPLY], "functions": [TOOL["function"]]}, json.dumps([TOOL]) + ONE),
        # Marks
        *(
            ([ASK, TWICE[1] | mark, ASK, REPLY], SECOND)
            for mark in ({"weight": 0}, {"train": False}, {"loss_mask": 0}, {"masked": True}, {"label": False})
        ),
        ({"messages": TWICE, "label": True, "weight": 1.0, "id": 0, "score": 0, "labels": ["maths"]}, BOTH),
        ({"messages": TWICE, "label": "algebra", "loss": 1.7, "documents": ["a.pdf"], "split": "train"}, BOTH),
        ({"messages": TWICE, "chosen": TWICE, "rejected": TWICE[:2]}, BOTH),
    ],
)
def test_each_shape_of_row(show, row, expected):
    assert show(row) == expected


def test_a_named_column_holds_the_messages(show):
    assert show({"chat": TWICE}, field="chat") == BOTH


@pytest.mark.parametrize("shape", ["messages", "exchange"])
def test_a_table_gives_no_call_the_arguments_of_another(tmp_path, shape):
    answers = [calls({"n": 1}), calls({"where": {"town": "Bern"}})]
    rows = [{"messages": [ASK, a]} if shape == "messages" else {"prompt": [ASK], "completion": [a]} for a in answers]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    texts = [shown(example, chat_tokenizer(FULL)) for example in examples_in(tmp_path / "rows.parquet")]
    assert texts == [CALLED, CALLED.replace('"n": 1', '"where": {"town": "Bern"}')]


ANSWERS = "{% if m.role == 'assistant' %}"
THINKS = template(
    ANSWERS + "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{% endif %}"
    "{{ ' / ' if m.content and m.tool_calls }}{{ m.content }}" + CALLS + END,
    prompt="[assistant]<think>",
)
THINKING = says("assistant", "<think>So</think>Mé")


@pytest.mark.parametrize(
    ("source", "stops", "messages", "expected"),
    [
        # What follows the stop token is not the model's to write.
        (template("{{ m.content }}" + END + "\n"), (), [ASK, REPLY], f"[user]Q{END}\n[assistant]«Mé{END}»\n"),
        # The next role's mark ends a turn.
        (
            template("{{ m.content }}" + CALLS, "<{{ m.role }}>", "<assistant>"),
            ("<user>", "<tool>"),
            [ASK, calls({}), RESULT, REPLY, ASK, calls({})],
            "<user>Q<assistant>«@f{}<tool>»9<assistant>«Mé<user>»Q<assistant>«@f{}<tool>»",
        ),
        # The end-of-turn mark is not a stop token yet.
        (template("{{ m.content }}<done>"), (), TWICE, BOTH.replace(END, "<done>")),
        # Only the last turn ends in a stop token.
        (
            template("{{ m.content }}{{ '<done>' if loop.last and m.role == 'assistant' else '<pause>' }}"),
            ("<done>",),
            TWICE,
            "[user]Q<pause>[assistant]«A<done>»[user]Q<pause>[assistant]«Mé<done>»",
        ),
        # No turn does.
        (template("{{ m.content }}\n"), (), [ASK, REPLY], f"[user]Q\n[assistant]«Mé\n{END}»"),
        (template("{{ m.content }}\n"), (), [ASK, says("assistant", "A ")], f"[user]Q\n[assistant]«A \n{END}»"),
        # It has no prompt for the assistant.
        (template(prompt=None), (), TWICE, BOTH),
        # The user's turn opens the answer.
        (
            template(ANSWERS + THOUGHT + "{{ m.content }}" + END + "{% else %}{{ m.content }}:{% endif %}", "", ""),
            (),
            [ASK, REPLY | {"reasoning": "So"}],
            f"Q:«(So)Mé{END}»",
        ),
        # Only the last turn keeps its reasoning.
        (
            THINKS,
            (),
            [ASK, calls({"n": 1}), RESULT, THINKING, ASK, THINKING],
            f"{CALLED}[tool]9{END}[assistant]«Mé{END}»[user]Q{END}[assistant]<think>«So</think>Mé{END}»",
        ),
        # Reasoning has no field, and belongs in the text.
        (
            template(prompt="[assistant]<think>"),
            (),
            [ASK, REPLY | {"reasoning": "So"}],
            ONE.replace("«", "<think>«So</think>"),
        ),
        # It pastes the arguments as they are.
        (FULL.replace("arguments | tojson", "arguments"), (), [ASK, calls({"n": 1})], CALLED),
        # It insists on ids.
        (FULL.replace("@", "@{{ c.id[:0] }}"), (), [ASK, calls({"n": 1})], CALLED),
        # It reads only parts.
        (template("{% for p in m.content %}{{ p.text }}{% endfor %}" + END), (), TWICE, BOTH),
        # It looks at how a text ends.
        (
            template("{{ m.content }}{{ '?' if m.role == 'user' and not m.content.endswith('Q') }}" + END),
            (),
            TWICE,
            BOTH,
        ),
    ],
)
def test_each_kind_of_template(show, source, stops, messages, expected):
    assert show(messages, source, stops=stops) == expected


def blocks(when, outside="", inside="{{ m.content }}" + CALLS):
    """A template with {% generation %} blocks around `inside`, for the messages that meet a condition."""
    block = "{%- generation -%} " + inside + END + " {%- endgeneration %}"
    comment = "{# It has {% generation %} blocks. #}"
    return comment + template(outside + "{% if " + when + " %}" + block + "{% else %}" + inside + END + "{% endif %}")


def test_what_generation_blocks_leave_out_is_context(show):
    assert show(TWICE, blocks("m.role == 'assistant'")) == BOTH
    assert show(TWICE, blocks("loop.last")) == SECOND


def test_generation_blocks_may_neither_hold_a_question_nor_miss_a_part(show):
    with pytest.raises(UserError, match="blocks leave out the reasoning of message 2"):
        show([ASK, REPLY | {"reasoning": "So"}], blocks("loop.last", outside=THOUGHT))
    with pytest.raises(UserError, match=r"blocks hold message 1 \(user\)"):
        show(TWICE, blocks("true"))
    with pytest.raises(UserError, match="blocks leave out the tool call of message 2"):
        show([ASK, calls({}), RESULT, REPLY], blocks("m.role == 'assistant' and m.content"))


def test_the_model_stops_at_its_own_tokens_and_at_the_end_of_a_turn():
    def stops(source, own=None, learns_turns=True):
        tokenizer = chat_tokenizer(source)
        tokenizer.add_tokens(["<pause>", "<done>"], special_tokens=True)
        ids = stop_token_ids(tokenizer, GenerationConfig(eos_token_id=own), learns_turns=learns_turns)
        return [tokenizer.decode([token]) for token in ids]

    marked = template("{% if m.thinking %}{{ m.thinking }}<pause>{% endif %}{{ m.content }}<pause><done>")
    assert stops(FULL, own=[ord("x")]) == ["x", END]
    assert stops(marked) == [END, "<done>"]
    assert stops(marked, learns_turns=False) == stops(None) == [END]


def test_a_row_fits_if_its_last_target_does(show):
    fitting = f"[user]Q{END}\n[assistant]«Mé{END}»"
    assert show([ASK, REPLY], template("{{ m.content }}" + END + "\n"), length=24) == fitting


def test_without_a_template_a_completion_follows_its_prompt(show):
    assert show({"prompt": "2 + 2 =", "completion": " 4"}, None) == f"2 + 2 =« 4{END}»"
    for row in ([ASK, REPLY], {"prompt": "Q", "completion": [calls({})]}):
        with pytest.raises(UserError, match="no chat template"):
            show(row, None)


@pytest.mark.parametrize("adds_a_space", [False, True])
def test_no_token_joins_a_prompts_last_word_to_its_completion(tmp_path, adds_a_space):
    pieces = ["</s>", "▁", "\n", "a", "b", "▁a", "▁b", "▁ab"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b")]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    scheme = "first" if adds_a_space else "never"
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme=scheme), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    rows = [{"prompt": "b a", "completion": "b"}, {"prompt": "b a ", "completion": "b"}]
    for example, answer in zip(examples_in(write_rows(tmp_path / "chat.jsonl", rows)), ["b", "▁b"], strict=True):
        ids, labels = encoder_for(tokenizer).encode(example, 10)
        assert ids[:2] == tokenizer.encode("b a") and labels == [-100, -100, pieces.index(answer), 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Hi"}, "no 'messages'"),
        ({"instruction": "Square it", "input": 0, "output": "0"}, "'input' is a number"),
        ([ASK, says("assistant", "So", channel="analysis"), REPLY], "message 2 is reasoning"),
        ([ASK, says("assistant", "On it", toolCalls=[{"name": "f"}])], "message 2 has 'toolCalls'"),
        ([ASK, says("assistant", "", tool_call='{"name": "f"}')], "message 2 has 'tool_call'"),
        ([ASK, says("assistant", "", more={"tool_calls": [{"name": "f"}]})], "message 2 has 'more'"),
        ([ASK], "no turn of the assistant"),
        ([says("asistant", "a")], "message 1 has the role 'asistant'"),
        ([says("user", 3)], "not a string. Fix message 1"),
        ([says("user", [{"type": "image"}])], "not text"),
        ({"messages": ["Hi"]}, "a list of messages"),
        ({"messages": "[" * 10**5}, "nests too deeply"),
        ([ASK, calls('{"n":' * 10**5)], "nests too deeply"),
        ([ASK, calls("{n: 1}")], "'arguments' in a tool call of message 2 is text that is not JSON"),
        ([ASK, calls('{"n": "\\ud800"}')], "surrogate"),
        ([ASK, says("assistant", f"One{END}two")], "holds the stop token"),
        ({"messages": [*TWICE, ASK], "response": "A"}, "'response' would not be learned"),
        ({"messages": [says("system", "S"), ASK, REPLY], "system": "T"}, "two different system prompts"),
        ({"messages": TWICE, "chat_template_kwargs": {"tokenize": True}}, "'tokenize'"),
        ({"prompt": "Q", "completion": "A", "label": False}, "'label' is False"),
        ({"messages": TWICE, "kto_tag": "false"}, "'kto_tag'"),
        ({"messages": TWICE, "weight": 0.5}, "'weight'"),
        ({"messages": TWICE, "loss_mask": [0, 0, 0, 1]}, "'loss_mask'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "'chosen'"),
        ({"messages": TWICE, "include_in_training": False}, "'include_in_training'"),
        ([ASK, REPLY | {"weight": 2}], "message 2 has 'weight'"),
        ([ASK | {"train": True}, REPLY], "message 1 is marked to be learned"),
        ([ASK, says("assistant", [{"type": "text", "text": "A", "train": False}])], "a part of message 2"),
    ],
)
def test_a_bad_row_is_named(show, row, message):
    with pytest.raises(UserError, match=rf"chat\.jsonl, line 1: .*{message}"):
        show(row)


@pytest.mark.parametrize(
    ("turn", "row", "message"),
    [
        ("{{ m.content }}", [ASK, calls({})], "tool call of message 2"),
        ("{{ m.content }}" + CALLS.replace("| tojson", "| list"), [ASK, calls({"n": 17})], "tool call of message 2"),
        ("{{ m.content }}", [ASK, REPLY | {"reasoning": "So"}], "reasoning of message 2"),
        ("{{ m.content.split('</think>')[-1] }}", [ASK, THINKING], "reasoning of message 2"),
        (
            "{{ m.content.split('</think>')[-1] }}",
            [ASK, says("assistant", "Write <think>it</think> so"), ASK, REPLY],
            "text of message 2",
        ),
        ("{{ m.content if m.role != 'system' }}", [says("system", "s"), ASK, REPLY], "system prompt of message 1"),
        ("{{ m.content if m.role != 'tool' }}" + CALLS, [ASK, calls({}), RESULT, REPLY], "tool result of message 3"),
        ("{{ m.content }}", {"messages": TWICE, "tools": [TOOL]}, "'tools'"),
        ("{{ m.content }}", {"messages": TWICE, "documents": [{"text": "Bern"}]}, "'documents'"),
        ("{{ m.content | upper }}", [ASK, REPLY], "text of message 2"),
        ("{{ m.content }}{{ m.content }}", [ASK, REPLY], "message 2 twice"),
        ("{{ m.content }}" + END + CALLS, [ASK, calls({}, content="A")], "stop token inside message 2"),
        ("{{ raise_exception('No!') }}", [ASK, REPLY], r"refuses the row \(No!\)"),
    ],
)
def test_a_row_that_the_template_would_spoil_is_refused(show, turn, row, message):
    with pytest.raises(UserError, match=rf"chat\.jsonl, line 1: .*{message}.*data\.chat_template"):
        show(row, template(turn + END))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda span: Span(span.message, 0, span.end, span.stop_id), "message 1"),
        (lambda span: Span(span.message, span.end - 1, span.end, span.stop_id), "text of message 2"),
        (lambda span: Span(span.message, span.start, span.end, None), "does not end in a stop token"),
    ],
)
def test_the_witness_catches_wrong_spans(show, monkeypatch, spoil, message):
    spans = Turns.spans
    monkeypatch.setattr(Turns, "spans", lambda *arguments: map(spoil, spans(*arguments)))
    with pytest.raises(UserError, match=message):
        show([ASK, REPLY])


def test_a_tokenizer_may_normalise_the_text(tmp_path):
    (example,) = examples_in(write_rows(tmp_path / "chat.jsonl", [{"prompt": "Q", "completion": "Me\u0301"}]))
    tokenizer = chat_tokenizer(FULL)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    assert shown(example, tokenizer) == ONE


def test_a_long_row_that_gives_no_tokens_is_not_tokenised_whole(tmp_path):
    (example,) = examples_in(write_rows(tmp_path / "chat.jsonl", [{"prompt": "~" * 10**6, "completion": "A"}]))
    tokenizer = chat_tokenizer(FULL)
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("~", "")
    with pytest.raises(UserError, match="hardly any tokens"):
        shown(example, tokenizer, length=30)


def test_the_work_grows_no_faster_than_the_row(tmp_path, monkeypatch):
    """Counts the characters that are rendered and tokenised, for a chain of calls that no user's turn breaks."""
    kind, counts = type(chat_tokenizer()), {}
    render, tokenize = kind.apply_chat_template, kind.__call__

    def count(name, text):
        counts[name] += len(text)
        return text

    monkeypatch.setattr(kind, "apply_chat_template", lambda *given, **keys: count("render", render(*given, **keys)))
    monkeypatch.setattr(kind, "__call__", lambda self, text, **keys: tokenize(self, count("tokenize", text), **keys))

    def work(messages, length):
        counts.update(render=0, tokenize=0)
        (example,) = examples_in(write_rows(tmp_path / "chat.jsonl", [{"messages": messages}]))
        return shown(example, chat_tokenizer(FULL), length=length), *counts.values()

    def chain(steps):
        return [ASK, *(message for step in range(steps) for message in (calls({"n": step}), RESULT)), REPLY]

    (_, few, _), (text, many, _) = work(chain(20), 10**6), work(chain(200), 10**6)
    assert many < 11 * few and len(re.findall("«@f", text)) == 200
    text, _, tokenised = work([ASK, says("assistant", "word " * 10**6), ASK, REPLY], 30)
    assert text == f"[user]Q{END}[assistant]«word word wo»" and tokenised < 10**5
