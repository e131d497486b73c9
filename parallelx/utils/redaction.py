"""Keeps keys, tokens and passwords out of results, logs, the screen and W&B.

A secret is known by its shape, by its place in a URL, or by the name of the flag, variable or setting that holds it.
One from this process's environment or command line, or from `remember_secrets`, is also found where it stands alone.
"""

import contextlib
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

REDACTED = "REDACTED"
T = TypeVar("T")

# Each pattern's `secret` group is replaced.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"(?P<secret>hf_[A-Za-z0-9]{30,}|wandb_v1_\w{20,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})",
        r"(?:(?<![A-Za-z0-9])|(?<=\\[nt]))(?P<secret>"
        r"sk-(?:proj|ant|or|svcacct|admin)-[\w-]{16,}|sk-(?=[\w-]*[A-Za-z0-9]{20})[\w-]+|[rs]k_(?:live|test)_\w{16,}"
        r"|(?:gsk_|xai-|r8_|pplx-|npm_|api_org_)[A-Za-z0-9]{30,}|(?:glpat|nvapi|xox[abeprs])-[\w-]{16,}"
        r"|pypi-[\w-]{50,}|dapi[0-9a-f]{32}|local-[0-9a-f]{40}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.[\w.-]{20,}"
        r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})",
        r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[\w+/=\s]|\\n)*(?:-----END [A-Z ]*PRIVATE KEY-----)?)",
        r"\b(?:[Bb]earer|Basic) +(?P<secret>(?=[\w.~+/-]*[\d=])[\w.~+/=-]{8,})",
        # A W&B key of the older kind looks like a commit's hash.
        r"\bwandb login(?: +--?[\w=:/.-]+)* +(?P<secret>[\w-]{20,})",
        r"://[^/\s:@'\"]*:(?P<secret>[^/\s'\"]+)@",
        r"://(?P<secret>[^/\s:@'\"]{16,})(?=:?[^/\s@]*@)",
        r"(?i)[?&](?:[\w-]*(?:signature|credential)|sig|key|code)=(?P<secret>[^&\s'\"]{8,})",
        r"hooks\.slack\.com/services/(?P<secret>[\w/]+)",
    )
]
_HINT = r"(?i:token|key|secret|pass|pwd|credential|auth|cookie|pat\b)"
# `NAME=value`, `name: value`, `"name": "value"`, `--name value` and `'--name', 'value'`. It only looks ahead, since
# the value of a harmless name may hold the next name.
_NAMED_VALUE = re.compile(
    rf"""(?<![\w.-])(?=(?P<name>(?P<flag>--?)?(?=[\w.-]{{0,80}}?{_HINT})[\w.-]{{1,100}})\\?["']?
    (?:[ ]*[:=][ ]*|(?(flag),?[ ]+(?!-)|(?!)))(?:(?:[Bb]earer|Basic|[Tt]oken)[ ]+)?
    (?:\\?(?P<quote>["']))?(?P<secret>(?(quote)(?:(?!\\?(?P=quote))[^\n]){{1,4096}}|[^\s"'\\,;&)}}\]]{{1,4096}})))""",
    re.VERBOSE,
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These name a secret whatever the value is. `token` and `key` alone also name a tokenizer's tokens and a row's columns.
_CERTAIN_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|authorization|cookie)\b|\w (pwd|pat)$"
    r"|\b(api|access|auth|private|license|hf|hub|wandb|github|refresh) ?(key|token)\b|\bapi keys\b"
)
_POSSIBLE_NAME = re.compile(r"\b(token|key|auth)\b|\w pass$")
_HARMLESS_NAME = re.compile(
    r"\b(files?|path|dir|url|ids?|index|name|type|len|length|size|count|dim|prefix|sock|env|mode|map|pattern|error)$"
    r"|\b(eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|video|audio|per|next) token\b"
    r"|\btoken (classification|pooling|embeddings?|level)\b|\bkey (value|padding)\b|\b(public|sort|cache) key\b"
)
# A switch, a small number, a special token, or a reference such as ${oc.env:HF_TOKEN}.
_HARMLESS_VALUE = re.compile(rf"(?i)true|false|none|null|yes|no|auto|[\d.-]{{1,5}}|<.*|\[.*|\{{.*|\$\{{.*|{REDACTED}")
_SHORTEST_KEY = 8
# A message or a prompt that was cut short may end in the start of a secret.
_TELLING_START = 16

_remembered: set[str] = set()


def remember_secrets(value: Any) -> None:
    """Find the secrets in a config, an environment or a command's words, so that `redact` knows them anywhere."""
    _remembered.update(_secrets_in(value))


def redact(value: T) -> T:
    """A copy of `value` with secrets replaced, in text at any depth of lists, dicts and dataclasses."""
    known = _known_pattern(frozenset(_remembered), tuple(os.environ.items()), tuple(sys.argv))

    def clean(text: str, is_secret: bool) -> str:
        if is_secret:
            return REDACTED
        spans = _spans(text) + ([found.span() for found in known.finditer(text)] if known else [])
        return _without(text, spans)

    return _map_text(clean, value)


def redact_files(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if (clean := redact_bytes(content)) != content:
                path.write_bytes(clean)


def redact_bytes(content: bytes) -> bytes:
    return redact(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _map_text(change: Callable[[str, bool], str], value: Any, name: str = "") -> Any:
    """Apply `change` to each text in `value`. It is also told whether the text's name says that it is a secret."""
    if isinstance(value, str):
        return change(value, _is_secret(name, value))
    if isinstance(value, Mapping):
        return {key: _map_text(change, item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        # In a command's words, a flag names the word after it.
        flags = [word if isinstance(word, str) and re.fullmatch(r"--?[\w.-]+", word) else "" for word in value]
        names = [name if flag else before or name for before, flag in zip(["", *flags], flags, strict=False)]
        return [_map_text(change, item, own) for item, own in zip(value, names, strict=True)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_map_text(change, vars(value)))
    return value


def _is_secret(name: str, value: str) -> bool:
    if not value or not re.search(_HINT, name):
        return False
    words = " ".join(_WORD.findall(name)).lower()
    if _HARMLESS_NAME.search(words) or _HARMLESS_VALUE.fullmatch(value):
        return False
    if value.startswith(("/", "./", "~")) and os.path.exists(os.path.expanduser(value)):
        return False
    if _CERTAIN_NAME.search(words):
        return True
    if not _POSSIBLE_NAME.search(words) or len(value) < _SHORTEST_KEY or re.search(r"\s", value):
        return False
    is_column = re.fullmatch(r"[a-z]+\d?([_./]([a-z]+\d?|\d{1,3}))*", value)
    return name.isupper() or (name.startswith("-") and words.endswith("token")) or not is_column


def _spans(text: str) -> list[tuple[int, int]]:
    """Where `text` shows by itself that it holds a secret."""
    matches = [found for shape in _SHAPES for found in shape.finditer(text)]
    if re.search(_HINT, text):
        matches += [found for found in _NAMED_VALUE.finditer(text) if _is_secret(found["name"], found["secret"])]
    return [found.span("secret") for found in matches]


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], REDACTED]
        position = max(position, end)
    return "".join(parts) + text[position:]


def _secrets_in(value: Any) -> set[str]:
    secrets: set[str] = set()

    def collect(text: str, is_secret: bool) -> str:
        secrets.update([text] if is_secret else (text[start:end] for start, end in _spans(text)))
        return text

    _map_text(collect, value)
    return set(filter(_is_distinctive, secrets))


def _is_distinctive(secret: str) -> bool:
    """Whether it can be told from other text. A password such as `train` is replaced only beside its name."""
    return len(secret) >= (12 if secret.isalpha() or secret.isdecimal() else 6)


@functools.lru_cache(maxsize=1)
def _known_pattern(
    remembered: frozenset[str], environment: Iterable[tuple[str, str]], arguments: Iterable[str]
) -> re.Pattern[str] | None:
    """Matches the known secrets in any case, since a tokenizer may return a prompt in lower case."""
    secrets = sorted(remembered | _secrets_in([dict(environment), list(arguments)]), key=len, reverse=True)
    patterns = [re.escape(secret) for secret in secrets]
    patterns += [re.escape(secret[:_TELLING_START]) + r"[\w+/=-]*" for secret in secrets if secret[_TELLING_START:]]
    return re.compile("|".join(patterns), re.IGNORECASE) if patterns else None
