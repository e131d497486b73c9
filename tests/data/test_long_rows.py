"""A long row is split or cut in bounded memory, and what becomes of it is counted."""

import itertools
import random
import resource

import pytest
import tokenizers
import transformers

from parallelx.data import text_files, tokenizing
from parallelx.data.inputs import Inputs
from parallelx.data.position import DataPosition
from parallelx.errors import Unsupported, UserError
from tests.data.samples import END, START, first_batch, resolved, save_text_model, targets
from tests.finetune.samples import chat_tokenizer, conversations, write_rows
from tests.helpers import finish, start


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("decoder"))


def texts(folder, *rows):
    return write_rows(folder / "rows.jsonl", [{"text": row} for row in rows])


def packed_stream(model, path):
    job, _ = resolved(model, path, name="text", pack=True, seq_len=8)
    return Inputs(job.model, job.model.meta_model(), job.config.data, []).stream(2, 8)


def test_packing_makes_every_token_a_target_once_and_resumes_within_a_document(model, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_TEXT_CHARACTERS", 10)
    letters = iter(map(chr, range(33, 127)))
    documents = ["".join(itertools.islice(letters, size)) for size in (3, 40, 7, 8, 14, 2)]
    (tmp_path / "rows.txt").write_text("\n".join(documents))
    stream = packed_stream(model, tmp_path / "rows.txt")
    drawn, pairs = list(stream.once()), []
    for batch in (each.batch for each in drawn):
        is_target = batch["labels"][:, 1:] != -100
        assert batch["input_ids"].shape[1] <= 8 and batch["position_ids"][:, 1:][is_target].all()
        pairs += zip(
            batch["input_ids"][:, :-1][is_target].tolist(), batch["labels"][:, 1:][is_target].tolist(), strict=True
        )
    assert sorted(pairs) == sorted(pair for text in documents for pair in itertools.pairwise([START, *text.encode()]))
    assert drawn[-1].position.notes(8) == ["3 of 6 rows were split into parts of 8 tokens."]
    assert any(each.position.parts for each in drawn)
    for before, expected in itertools.pairwise(drawn):
        found = next(stream.endless(before.position))
        assert found.position == expected.position and found.batch["labels"].equal(expected.batch["labels"])
    assert next(stream.endless(drawn[-1].position)).batch["labels"].equal(drawn[0].batch["labels"])


def test_a_row_that_changed_after_the_first_epoch_is_noticed(model, tmp_path):
    stream = packed_stream(model, texts(tmp_path, *["1234567"] * 6))
    position = next(drawn.position for drawn in stream.endless(DataPosition()) if drawn.position.epoch)
    texts(tmp_path, *["1234567"] * 5, "changed")
    with pytest.raises(UserError, match="have changed"):
        next(stream.endless(position))


def test_packing_refuses_a_conversation_that_does_not_fit(model, tmp_path):
    path = write_rows(tmp_path / "chat.jsonl", [{"messages": conversations(1)[0]}])
    with pytest.raises(UserError, match=r"line 1: the row is longer than 40 tokens.*task\.seq_len"):
        resolved(model, path, name="chat", pack=True, seq_len=40)


def test_padding_never_enters_a_routers_loss(tmp_path):
    model = save_text_model(tmp_path / "moe", "MixtralForCausalLM", num_key_value_heads=2, output_router_logits=True)
    path = texts(tmp_path, "seven..", "one")
    with pytest.raises(Unsupported, match="router's loss"):
        resolved(model, path, name="text", pack=True, seq_len=8)
    batch = first_batch(model, path, name="text", pack=True, seq_len=16, batch_size=1)
    assert batch["input_ids"].tolist() == [[START, *b"seven..", START, *b"one"]]


@pytest.mark.parametrize("task", ["train", "finetune"])
def test_a_text_gets_each_mark_once_and_no_end_where_it_is_cut(tmp_path, task):
    model, path = save_text_model(tmp_path / "model", ends=True), texts(tmp_path, "a", "<s>a<|im_end|>", "abcdef")
    batch = first_batch(model, path, task, name="text", batch_size=3, seq_len=4)
    assert targets(batch["labels"]) == [[97, END], [97, END], [97, 98, 99]]
    assert batch["input_ids"][:, 0].tolist() == [START] * 3


def test_an_encoder_decoder_learns_to_stop_only_where_its_target_ends():
    writer = tokenizing.TextTokenizer(chat_tokenizer(), is_target=True)
    assert [writer.cut(text, 3, is_learned=True) for text in ("ab", "abc")] == [
        ([97, 98, END], False),
        ([97, 98, 99], True),
    ]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_blocks_give_the_tokens_of_the_whole_text(monkeypatch, kind):
    draw = random.Random(0)
    words = [
        "".join(draw.choices("abcé", k=draw.randint(1, 6))) + draw.choice(["", "", ".\n", " "]) for _ in range(900)
    ]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.pre_tokenizers
    inner.pre_tokenizer = steps.ByteLevel() if kind == "bytes" else steps.Metaspace(prepend_scheme="first")
    inner.train_from_iterator(
        [text := " ".join(words)], tokenizers.trainers.BpeTrainer(vocab_size=99, show_progress=False)
    )
    monkeypatch.setattr(tokenizing, "BLOCK_CHARACTERS", 100)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    assert list(tokenizing.TextTokenizer(tokenizer).tokens(text)) == inner.encode(text).ids


_HUGE_ROWS = """
import sys
from parallelx.api.cli import preview
for overrides in sys.argv[1:]:
    assert preview.main([*overrides.split(), "task=train", "task.steps=1", "task.seq_len=64"]) == 0
"""


@pytest.mark.breadth
def test_rows_of_20_megabytes_are_read_within_a_cap_on_memory(model, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    huge = "a word " * 3_000_000
    write_rows(tmp_path / "text.jsonl", [{"text": huge, "other": huge}])
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": huge}]
    write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    jobs = [
        f"model={model} data=chat data.path=chat.jsonl",
        f"model={model} data=text data.path=text.jsonl",
        f"model={model} data=text data.path=text.jsonl data.pair=other",
        "model=t5-small model.size=tiny data=dataset data.path=text.jsonl data.label=other",
    ]
    status, screen = finish(start(["-c", _HUGE_ROWS, *jobs], tmp_path, preexec_fn=cap))
    assert status == 0, screen
    assert [line.split()[-1] for line in screen.splitlines() if "rows that lost targets" in line] == ["1"] * 4
