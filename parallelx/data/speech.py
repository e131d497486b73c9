"""The tokens that start a Whisper-style transcript: the language, the task, and whether timestamps follow.

Training uses the tokens that `generate` will start with. The tokenizer's own differ: given a language, it leaves out
the task, and it gives an English-only model a language.
"""

import contextlib
import re
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TASK_IDS, TO_LANGUAGE_CODE

from parallelx.config.schema import DataConfig
from parallelx.data.classes import medium_of
from parallelx.data.examples import Example, ExampleReader
from parallelx.data.sources import Source
from parallelx.data.tokenizer import configured_tokenizer
from parallelx.errors import UserError
from parallelx.models.spec import ModelSpec

_NO_TIMES = "<|notimestamps|>"
_TIME = re.compile(r"<\|\d+\.\d+\|>")
_MARK = re.compile(r"<\|[a-z]+\|>")
# Data with more rows is not read to its end in order to learn that it has only one language.
_MOST_ROWS_SURVEYED = 20_000


class SpeechPrompt:
    """A row's language and task are those under `data.tokenizer`, or else its own, or else the model's."""

    def __init__(self, generation: Any, tokenizer: Any, data: DataConfig) -> None:
        vocabulary = tokenizer.get_vocab()
        # The generation config of an old checkpoint has none of these tables.
        self._languages = getattr(generation, "lang_to_id", None) or {
            mark: vocabulary[mark] for code in LANGUAGES if (mark := f"<|{code}|>") in vocabulary
        }
        self._tasks = getattr(generation, "task_to_id", None) or {
            task: vocabulary[f"<|{task}|>"] for task in TASK_IDS if f"<|{task}|>" in vocabulary
        }
        self._no_times = getattr(generation, "no_timestamps_token_id", None) or vocabulary[_NO_TIMES]
        self._has_times = bool(getattr(tokenizer, "predict_timestamps", False))
        self._asks_for_times = bool(data.tokenizer.get("predict_timestamps"))
        self._given = {key: str(data.tokenizer[key]) for key in ("language", "task") if data.tokenizer.get(key)}
        self._own = {
            key: getattr(generation, key, None) or getattr(tokenizer, key, None) for key in ("language", "task")
        }
        self._has_tables = hasattr(generation, "lang_to_id")
        has_languages = self._has_tables or "language" in self._given or bool(self._own["language"])
        self._is_multilingual = getattr(generation, "is_multilingual", has_languages)

    @classmethod
    def of(cls, spec: ModelSpec, tokenizer: Any | None, data: DataConfig) -> "SpeechPrompt | None":
        """None for a model whose transcripts start with no such tokens."""
        transcribes = medium_of(spec.model_class) == "audio" and spec.model_class.can_generate()
        if not (transcribes and tokenizer and _NO_TIMES in tokenizer.get_vocab()):
            return None
        return cls(spec.generation_config, tokenizer, data)

    def tokens(self, example: Example) -> list[int]:
        """What lies between the decoder's start token and the example's transcript."""
        self._check_transcript(example)
        language, task = self.language_and_task(example)
        ids = [self._languages[f"<|{language}|>"], self._tasks[task]] if self._is_multilingual else []
        return ids if self._has_times else [*ids, self._no_times]

    def language_and_task(self, example: Example) -> tuple[str, str]:
        language, task = self._language(example), self._task(example)
        if not self._is_multilingual:
            if language not in (None, "en") or task != "transcribe":
                raise UserError(
                    f"{example.where}: the model only transcribes English, and cannot {task} {language or 'speech'!r}. "
                    "Use a multilingual one."
                )
            return "en", task
        if language is None:
            raise UserError(
                f"{example.where}: the model must be told the audio's language. Set data.tokenizer.language, or give "
                "each row a 'language'."
            )
        if f"<|{language}|>" not in self._languages:
            raise UserError(
                f"{example.where}: the model has no token for the language {language!r}. Set data.tokenizer.language "
                "to the nearest that it has."
            )
        return language, task

    def settings(self, pairs: set[tuple[str, str]], *, are_all: bool) -> dict[str, Any]:
        """The generation settings of a model that was trained on these pairs of a language and a task."""
        settings: dict[str, Any] = {"no_timestamps_token_id": self._no_times, "return_timestamps": self._has_times}
        if not self._is_multilingual:
            return settings | {"language": None, "task": None, "forced_decoder_ids": [[1, self._no_times]]}
        languages = {language for language, _ in pairs}
        has_one_language = len(languages) == 1 and (are_all or "language" in self._given)
        return settings | {
            # Without one, `generate` detects it, as the model has learned to.
            "language": min(languages) if has_one_language else None,
            "task": min(task for _, task in pairs),
            "forced_decoder_ids": None,
            "is_multilingual": True,
            "lang_to_id": self._languages,
            "task_to_id": self._tasks,
        }

    def generate_options(self) -> dict[str, str]:
        """The arguments of `generate` for the language and the task under `data.tokenizer`."""
        if self._asks_for_times:
            raise UserError("task=generate writes no timestamps. Drop data.tokenizer.predict_timestamps.")
        if self._is_multilingual and self._given and not self._has_tables:
            raise UserError(
                "The model's generation_config.json has no lang_to_id, so it cannot be told a language or a task. "
                "Copy that file from its base model, or drop them from data.tokenizer."
            )
        if self._is_multilingual and "language" not in self._given:
            return self._given
        language, task = self.language_and_task(Example("data.tokenizer"))
        return {"language": language, "task": task} if self._is_multilingual else {}

    def _language(self, example: Example) -> str | None:
        given, in_row = _code(self._given.get("language")), _code(example.speech.get("language"))
        # A language that the model lacks is rightly trained under another's token.
        if given and f"<|{in_row}|>" in self._languages and in_row != given:
            raise UserError(
                f"{example.where}: the row's language is {in_row!r}, but data.tokenizer.language is {given!r}. Drop "
                "that key, or remove the row's."
            )
        return given or in_row or _code(self._own["language"])

    def _task(self, example: Example) -> str:
        given, in_row = self._given.get("task"), example.speech.get("task", "").strip().lower()
        if in_row and (in_row not in TASK_IDS or (given and in_row != given)):
            wanted = f"data.tokenizer.task={given}" if given else " or ".join(TASK_IDS)
            raise UserError(f"{example.where}: the row's task is {in_row!r}, and not {wanted}. Fix or remove it.")
        return given or in_row or self._own["task"] or "transcribe"

    def _check_transcript(self, example: Example) -> None:
        text = example.text or ""
        if mark := _MARK.search(text):
            raise UserError(
                f"{example.where}: the transcript has the special token {mark[0]}, which the job adds. Remove it."
            )
        if text.strip() and bool(_TIME.search(text)) != self._has_times:
            found, setting = ("no timestamps", "false") if self._has_times else ("timestamps", "true")
            raise UserError(
                f"{example.where}: the transcript has {found} such as <|0.00|>. Set "
                f"data.tokenizer.predict_timestamps={setting}, or fix the row."
            )


def generation_settings(spec: ModelSpec, data: DataConfig) -> dict[str, Any]:
    """What the saved model's generation config needs, so that `generate` starts it as training did."""
    prompt = SpeechPrompt.of(spec, configured_tokenizer(spec, data), data) if data.name == "dataset" else None
    if prompt is None:
        return {}
    examples = ExampleReader(Source.for_training(data), data.model_copy(update={"field": "text"}), "audio", None)
    pairs, are_all = set(), False
    # A bad row that the run did not reach must not keep its model from being saved.
    with contextlib.suppress(UserError):
        for number, example in enumerate(examples.examples(), 1):
            pairs.add(prompt.language_and_task(example))
            if number == _MOST_ROWS_SURVEYED:
                break
        else:
            are_all = True
    return prompt.settings(pairs, are_all=are_all) if pairs else {}


def _code(language: str | None) -> str | None:
    """The model's code for a language that is given as German, de, de-AT or <|de|>."""
    if not language:
        return None
    name = language.strip().lower().removeprefix("<|").removesuffix("|>")
    return TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
