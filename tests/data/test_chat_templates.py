"""Random conversations through every chat template that the installed trl ships.

Each text of a conversation is a word of its own, so the judge needs only to count words in the decoded tokens.
"""

import collections
import importlib.util
import itertools
import json
import random
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from parallelx.data.chat.conversations import read_conversation
from parallelx.data.chat.encoder import ChatEncoder
from parallelx.data.examples import Example
from parallelx.data.tokenizer import stop_token_ids
from parallelx.errors import UserError

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
KINDS = ("plain", "parts", "system", "reasoning", "inline reasoning", "calls", "everything")
MARK = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|<(?:end|start)_of_[a-z]+>|</assistant>|\[/?[A-Z_]{4,}\]")
# Those that real models list in their generation config. Half of the tokenizers know none, as a base model's.
STOP = re.compile(
    r"<turn\|>|<\W?(im_end|eo[tm]_id|eot|end_of_turn|return|call|observation|END_OF_TURN_TOKEN|end.of.sentence"
    r"|end_of_utterance|content_model_end_sampling|/assistant)\W?>|<\|tool_response>"
)
ENDINGS = ("", ".", " and more", ' "so"', "\nline", " é🙂", " a\\b", " <b>")


def tokenizer_for(source):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({token: at for at, token in enumerate([*alphabet, "ĊĊ"])}, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", *sorted(set(MARK.findall(source)))])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=source)


@dataclass
class Sample:
    """A row, the same in the form that transformers documents, and what must become of each word."""

    draws: random.Random
    row: dict = field(default_factory=dict)
    standard: list = field(default_factory=list)
    learned: list = field(default_factory=list)
    given: list = field(default_factory=list)
    may_be_dropped: list = field(default_factory=list)
    # For each turn of the assistant, its words.
    turns: list = field(default_factory=list)
    numbers: itertools.count = field(default_factory=lambda: itertools.count(100))

    def word(self, fate):
        fate.append(f"zq{next(self.numbers)}x")
        return fate[-1]

    def text(self, fate):
        return self.word(fate) + self.draws.choice(ENDINGS)

    def add(self, message, stored=None):
        self.standard.append(message)
        self.row.setdefault("messages", []).append(stored or message)


def draw(kind, draws):
    sample = Sample(draws)

    def has(feature):
        return kind == feature or (kind == "everything" and draws.random() < 0.5)

    def say(role, fate):
        message = {"role": role, "content": sample.text(fate)}
        cut = [message["content"][:3], message["content"][3:]]
        sample.add(message, has("parts") and message | {"content": [{"type": "text", "text": text} for text in cut]})

    def think(fate):
        message, stored = sample.standard[-1], sample.row["messages"][-1]
        if has("reasoning"):
            thought, name = sample.text(fate), draws.choice(["reasoning_content", "reasoning", "thinking"])
            sample.row["messages"][-1] = stored | {name: thought}
            sample.standard[-1] = message | {"reasoning_content": thought}
        elif has("inline reasoning") and "tool_calls" not in message:
            message = message | {"content": f"<think>\n{sample.text(fate)}\n</think>\n\n{message['content']}"}
            sample.standard[-1] = sample.row["messages"][-1] = message

    def call():
        calls, stored = [], []
        for _ in range(draws.choice([1, 1, 2])):
            arguments = {sample.word(sample.learned): sample.text(sample.learned), "count": 3}
            function = {"name": draws.choice(["lookup", "measure"]), "arguments": arguments}
            calls.append({"id": f"call{next(sample.numbers):05}", "type": "function", "function": function})
            as_stored = draws.choice([arguments, json.dumps(arguments)])
            stored.append(calls[-1] | {"function": function | {"arguments": as_stored}})
        content = sample.text(sample.learned) if draws.random() < 0.25 else ""
        message = {"role": "assistant", "content": content, "tool_calls": calls}
        sample.add(message, message | {"content": content or None, "tool_calls": stored})
        return calls

    if has("system"):
        say("system", sample.given)
    if has("calls") and draws.random() < 0.5:
        parameters = {"type": "object", "properties": {"count": {"type": "integer", "description": "How many"}}}
        function = {"name": "lookup", "description": sample.word(sample.given), "parameters": parameters}
        sample.row["tools"] = [{"type": "function", "function": function}]
    for left in reversed(range(draws.randint(1, 3))):
        say("user", sample.given)
        if has("calls"):
            calls = call()
            ends_here = not left and draws.random() < 0.3
            think(sample.learned if ends_here else sample.may_be_dropped)
            if ends_here:
                break
            for each in calls:
                link = {"tool_call_id": each["id"], "name": each["function"]["name"]}
                sample.add({"role": "tool", "content": sample.text(sample.given), **link})
        say("assistant", sample.learned)
        think(sample.may_be_dropped if left else sample.learned)
    return sample


def rendered(tokenizer, messages, tools=None, **options):
    """What transformers writes, with the content as texts or else as parts; None if it raises or loses the question."""
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in (messages, as_parts):
        try:
            text = tokenizer.apply_chat_template(form, tools=tools, tokenize=False, **options)
        except Exception:
            continue
        question = next(message["content"] for message in messages if message["role"] == "user")
        if question in text and "{'type': 'text'" not in text:
            return text
    return None


def judge(sample, tokenizer, stops, ids, labels):
    places = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
    runs = [[label for _, label in run] for is_target, run in places if is_target]
    targets, whole = "".join(tokenizer.decode(run) for run in runs), tokenizer.decode(ids)
    assert all(label in (-100, token, *stops) for token, label in zip(ids, labels, strict=True))
    assert all(run[-1] in stops and set(run[:-1]).isdisjoint(stops) for run in runs)
    assert all(targets.count(word) == whole.count(word) == 1 for word in sample.learned)
    assert all(targets.count(word) == whole.count(word) <= 1 for word in sample.may_be_dropped)
    assert all(word in whole and word not in targets for word in sample.given)
    assert not re.search(r"\\\"count|\{'(zq|type)|None|null", targets), "a call is quoted twice, or in Python's form"
    assert targets.count("</think>") <= sum(message["role"] == "assistant" for message in sample.standard)

    # Where the text goes on from the prompt for a turn, the targets start exactly there.
    starts = [at for at in range(1, len(ids)) if labels[at] != -100 and labels[at - 1] == -100]
    given = {tokenizer.decode(ids[:at]).rstrip("\n") for at in starts}
    for index, message in enumerate(sample.standard):
        if message["role"] == "assistant":
            prompt = rendered(tokenizer, sample.standard[:index], sample.row.get("tools"), add_generation_prompt=True)
            if prompt and whole.startswith(prompt) and labels[len(tokenizer.encode(prompt.rstrip("\n"))) - 1] == -100:
                assert prompt.rstrip("\n") in given, "the start of a turn is not learned"
            elif prompt and whole.startswith(prompt):
                assert sample.standard[index - 1]["role"] == "tool", "the prompt is learned"


def outcomes(path, seed):
    """Judge one conversation of each kind, and say whether it was right or refused."""
    source, draws = path.read_text(), random.Random(f"{path.name} {seed}")
    tokenizer = tokenizer_for(source)
    is_stop = re.compile(STOP.pattern + (r"|<\|user\|>" if "<|observation|>" in source else "")).fullmatch
    own = [token for text, token in tokenizer.get_added_vocab().items() if is_stop(text)] * draws.randint(0, 1)
    stops = stop_token_ids(tokenizer, GenerationConfig(eos_token_id=own), learns_turns=True)
    encoder = ChatEncoder(tokenizer, stops)
    for kind in KINDS:
        sample = draw(kind, draws)
        standard = rendered(tokenizer, sample.standard, sample.row.get("tools"))
        try:
            ids, labels = encoder.encode(Example("line 7", conversation=read_conversation(sample.row)), 10**6)
        except UserError as error:
            assert re.match(r"line 7: .*(message \d|'tools'|refuses the row).*data\.chat_template", str(error))
            # What transformers writes whole is refused only where its form is wrong.
            if standard and all(word in standard for word in sample.learned + sample.given):
                faults = "stop token inside|without the header|blocks leave out the reasoning"
                assert "</think><think>" in standard or re.search(faults, str(error))
            yield kind, "refused"
            continue
        if kind in ("plain", "parts"):
            assert standard in (tokenizer.decode(ids), tokenizer.decode(ids[:-1]))
        judge(sample, tokenizer, stops, ids, labels)
        yield kind, "right"


@pytest.mark.slow
@pytest.mark.skipif(TRL is None, reason="trl is not installed")
def test_every_template_is_right_or_refuses_by_name():
    counts = collections.Counter()
    for path in TEMPLATES:
        try:
            counts.update(outcomes(path, seed=0))
        except AssertionError as error:
            raise AssertionError(f"under {path.name}") from error
    print(*(f"{kind}: {counts[kind, 'right']} right, {counts[kind, 'refused']} refused" for kind in KINDS), sep="\n")
    assert counts["plain", "right"] == counts["parts", "right"] == len(TEMPLATES) > 0
    assert all(counts[kind, "right"] > len(TEMPLATES) / 4 for kind in KINDS)
