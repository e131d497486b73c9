"""Whisper learns its transcripts after the tokens that `generate` starts it with."""

import types

import numpy
import pytest
import soundfile
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from parallelx.data.speech import generation_settings
from parallelx.errors import UserError
from parallelx.jobs.components import task_of
from tests.data.samples import resolved, targets
from tests.finetune.samples import write_rows

NAMES = ["endoftext", "startoftranscript", "en", "zh", "de", "es", "translate", "transcribe", "notimestamps"]
IDS = {name: 256 + at for at, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def whispers(tmp_path_factory):
    """A multilingual model, an English-only one, and one whose generation config says nothing of languages."""
    marks = {f"<|{name}|>": token for name, token in IDS.items()}
    vocabulary = dict(zip(sorted(ByteLevel.alphabet()), range(256), strict=True)) | marks
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=list(marks)[1:])
    ends = {"eos_token_id": 256, "bos_token_id": 256, "pad_token_id": 256, "decoder_start_token_id": 257}
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50, "vocab_size": 270}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**sizes, **ends, encoder_ffn_dim=8, decoder_ffn_dim=8, begin_suppress_tokens=None)
    )
    english = {"is_multilingual": False, "no_timestamps_token_id": IDS["notimestamps"]}
    tables = {
        "lang_to_id": {f"<|{name}|>": IDS[name] for name in NAMES[2:6]},
        "task_to_id": {name: IDS[name] for name in NAMES[6:8]},
    }
    folders = {}
    for kind, settings in {"many": english | tables | {"is_multilingual": True}, "english": english, "old": {}}.items():
        folders[kind] = tmp_path_factory.mktemp(kind)
        model.generation_config = transformers.GenerationConfig(**ends, **settings)
        for part in (model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=1)):
            part.save_pretrained(folders[kind])
    return folders


@pytest.fixture
def transcribe(whispers, tmp_path):
    def transcribe(kind, options, *rows, task="train", **keys):
        soundfile.write(tmp_path / "a.wav", numpy.zeros(800), 16000)
        write_rows(tmp_path / "metadata.jsonl", [{"file_name": "a.wav", "text": "ok"} | row for row in rows or [{}]])
        return resolved(whispers[kind], tmp_path, task, tokenizer=options, **keys)

    return transcribe


@pytest.mark.parametrize(
    ("kind", "options", "row", "prompt"),
    [
        ("many", {"language": "de"}, {}, "de transcribe notimestamps"),
        ("many", {"language": "Spanish", "task": "translate"}, {}, "es translate notimestamps"),
        ("many", {}, {"locale": "zh-CN"}, "zh transcribe notimestamps"),
        ("many", {"language": "de"}, {"language": "gsw"}, "de transcribe notimestamps"),
        ("many", {"language": "de", "predict_timestamps": True}, {"text": "<|0.00|>ok"}, "de transcribe"),
        ("english", {"language": "en"}, {}, "notimestamps"),
        ("old", {"language": "de"}, {}, "de transcribe notimestamps"),
        ("old", {}, {}, "notimestamps"),
    ],
)
def test_training_and_generation_start_alike(transcribe, whispers, kind, options, row, prompt):
    job, _ = transcribe(kind, options, row)
    batch, expected = job.workload.example, [IDS[name] for name in prompt.split()]
    labels = batch["labels"][0].tolist()
    assert (labels[: len(expected)], labels[-1]) == (expected, IDS["endoftext"])
    assert job.model.tokenizer().decode(labels[len(expected) : -1], decode_with_timestamps=True).endswith("ok")
    assert max(labels[len(expected) : -1]) < 256

    model, calls = transformers.WhisperForConditionalGeneration.from_pretrained(whispers[kind]), []
    for name, value in generation_settings(job.model, job.config.data).items():
        setattr(model.generation_config, name, value)
    model.get_decoder().embed_tokens.register_forward_hook(lambda _, given, __: calls.append(given[0][0].tolist()))
    with torch.no_grad():
        model.generate(batch["input_features"], max_new_tokens=1)
    assert calls[0] == [IDS["startoftranscript"], *expected]


@pytest.mark.parametrize(
    ("kind", "options", "prompt"),
    [
        ("many", {"language": "German"}, "de transcribe notimestamps"),
        ("many", {"language": "es", "task": "translate"}, "es translate notimestamps"),
        ("english", {"language": "en"}, "notimestamps"),
    ],
)
def test_generation_follows_the_language(transcribe, whispers, kind, options, prompt):
    job, _ = transcribe(kind, options, task="generate")
    model, calls = transformers.WhisperForConditionalGeneration.from_pretrained(whispers[kind]), []
    model.get_decoder().embed_tokens.register_forward_hook(lambda _, given, __: calls.append(given[0][0].tolist()))
    runner = types.SimpleNamespace(model=model, generate=lambda batch, **keys: model.generate(**batch, **keys))
    task_of(job.config).decode(job, runner)
    assert calls[0] == [IDS[name] for name in ["startoftranscript", *prompt.split()]]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("english", {"language": "de"}, "only transcribes English"),
        ("old", {"language": "de"}, "no lang_to_id"),
        ("many", {"predict_timestamps": True}, "writes no timestamps"),
    ],
)
def test_generation_refuses_what_it_cannot_follow(transcribe, kind, options, message):
    with pytest.raises(UserError, match=message):
        transcribe(kind, options, task="generate")


def test_each_row_has_its_own_language_and_the_saved_model_detects_it(transcribe):
    job, _ = transcribe("many", {}, {"language": "German"}, {"language": "es"})
    assert job.workload.example["labels"][:, 0].tolist() == [IDS["de"], IDS["es"]]
    assert generation_settings(job.model, job.config.data)["language"] is None


@pytest.mark.parametrize(
    ("kind", "options", "row", "message"),
    [
        ("many", {}, {}, r"Set data\.tokenizer\.language"),
        ("many", {"language": "de"}, {"language": "es"}, "the row's language is 'es'"),
        ("many", {}, {"language": "Klingon"}, "no token for the language 'klingon'"),
        ("many", {"language": "de"}, {"text": "<|0.00|>ok"}, "predict_timestamps=true"),
        ("english", {"language": "de"}, {}, "only transcribes English"),
    ],
)
def test_a_prompt_that_cannot_be_right_is_refused(transcribe, kind, options, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        transcribe(kind, options, row)


def test_a_cut_transcript_is_counted_and_does_not_end(transcribe):
    job, notes = transcribe("english", {}, {"text": "far too many words"}, {}, seq_len=6)
    assert [row[-1] == IDS["endoftext"] for row in targets(job.workload.example["labels"])] == [False, True]
    assert "1 of 2 rows were cut to 6 tokens, and 1 of them lost target tokens" in notes
