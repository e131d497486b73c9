"""Tokenises a text of any length in bounded memory, between the special tokens that its tokenizer puts around it."""

import collections
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

# A tokenizer takes a few hundred bytes for each character, so it gets this many at a time.
BLOCK_CHARACTERS = 2**16
# A block is tokenised after this much of the one before, so that it is not taken for the start of a text.
_LEAD_CHARACTERS = 32
# Where a block may end: no token reaches across these.
_ENDS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S(?= )", r".*\n(?=\S)")]


class TextTokenizer:
    """Tokenises inputs or, with `is_target`, what an encoder-decoder is to write."""

    def __init__(self, tokenizer: Any, *, is_target: bool = False) -> None:
        self._tokenizer, self._is_target = tokenizer, is_target
        self._keeps_the_end = tokenizer.truncation_side == "left" and not is_target

    def tokens(self, text: str) -> Iterator[int]:
        """All of the text's tokens. A mark that the text has already, as a rendered chat does, is not added again."""
        before, after = self._marks
        blocks = self._blocks(text)
        block = next(blocks, [])
        if block[: len(before)] != before:
            yield from before
        yield from block
        for block in blocks:
            yield from block
        if block[len(block) - len(after) :] != after:
            yield from after

    def cut(self, text: str, length: int, *, is_learned: bool) -> tuple[list[int], bool]:
        """At most `length` tokens, and whether there were more.

        A text that `is_learned` gets no end mark where it is cut: the model would learn to stop there.
        """
        before, after = self._marks
        tokens = self.tokens(text)
        ids = list(itertools.islice(tokens, length + 1))
        if len(ids) <= length:
            return ids, False
        if self._keeps_the_end:
            last = list(collections.deque(itertools.chain(ids, tokens), maxlen=length))
            return (before + last[len(before) :])[:length], True
        end = [] if is_learned else after[:length]
        return ids[: length - len(end)] + end, True

    def shortened(self, text: str, length: int) -> str:
        """The side of the text that `cut` keeps, with more than `length` tokens if there are so many."""
        size = 8 * length
        while True:
            part = text[-size:] if self._keeps_the_end else text[:size]
            if size >= min(len(text), 8 * length + BLOCK_CHARACTERS) or len(self._ids(part)) > length:
                return part
            size *= 2

    def unmarked(self, text: str) -> Iterator[int]:
        return itertools.chain.from_iterable(self._blocks(text))

    def _ids(self, text: str, *, marked: bool = False) -> list[int]:
        argument = "text_target" if self._is_target else "text"
        return self._tokenizer(**{argument: text}, add_special_tokens=marked, verbose=False)["input_ids"]

    @functools.cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text."""
        # Whatever its alphabet, it can write one of its own tokens.
        sample = "a " + self._tokenizer.decode([self._tokenizer.vocab_size // 2])
        plain, marked = self._ids(sample), self._ids(sample, marked=True)
        start = next(at for at in range(len(marked) + 1) if marked[at : at + len(plain)] == plain)
        before, after = marked[:start], marked[start + len(plain) :]
        # A decoder's tokenizer, such as GPT-2's in a captioner, adds no end. The model would never learn to stop.
        if self._is_target and not after and self._tokenizer.eos_token_id is not None:
            after = [self._tokenizer.eos_token_id]
        return before, after

    def _blocks(self, text: str) -> Iterator[list[int]]:
        start = 0
        while start < len(text):
            stop = start + BLOCK_CHARACTERS
            if stop < len(text):
                ends = (end.match(text, start + BLOCK_CHARACTERS // 2, stop) for end in _ENDS)
                stop = next((end.end() for end in ends if end), stop)
            lead = text[max(0, start - _LEAD_CHARACTERS) : start]
            known = self._ids(lead) if lead else []
            ids = self._ids(lead + text[start:stop])
            yield ids[len(known) :] if ids[: len(known)] == known else self._ids(text[start:stop])
            start = stop
