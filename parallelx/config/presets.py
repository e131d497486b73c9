"""Where presets lie, and those that Hydra would not find by itself: `.yml` files and any layout's name."""

import contextlib
import re
import warnings
from pathlib import Path

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from parallelx.config.layout import Layout
from parallelx.errors import ConfigError, UserError, first_line

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_WORD = re.compile(r"[\w.+-]+")
# The (group, name) that `offer_presets` last put in Hydra's store. Its next call removes them.
_stored: list[tuple[str, str]] = []


def groups() -> dict[str, list[str]]:
    """Our config groups, each with its presets."""
    folders = sorted(path for path in CONF.iterdir() if path.is_dir())
    return {folder.name: sorted(path.stem for path in folder.glob("*.y*ml")) for folder in folders}


def offer_presets(overrides: list[str], config_dir: Path | None) -> None:
    """Make the presets that the overrides name known to Hydra. Raises ConfigError for one that is broken."""
    while _stored:
        group, name = _stored.pop()
        ConfigStore.instance().repo[group].pop(f"{name}.yaml", None)
    files = [path for root in filter(None, [CONF, config_dir]) for path in sorted(root.glob("*/*.y*ml"))]
    waiting = [" ".join(overrides)]
    seen: set[str] = set()
    while waiting:
        words = set(_WORD.findall(text := waiting.pop())) - seen
        seen |= words
        # Hydra would merge a file with what is stored under its name.
        for word in words - {path.stem for path in files if path.parent.name == "parallel"}:
            with contextlib.suppress(UserError):
                _store("parallel", word, Layout.from_name(word).model_dump(exclude_unset=True))
        named = [path for path in files if path.stem in words and path.parent.name in text]
        # A preset may name others, in its own group or in any.
        waiting += [f"{path.parent.name} {_read(path)}" for path in named]


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        node = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise ConfigError([f"{path}{place} is not valid YAML: {error.problem}{context}. Correct it."]) from error
    except (OSError, ValueError, AssertionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError([f"{path} cannot be read ({first_line(error)}). Save it as YAML in UTF-8."]) from error
    if not OmegaConf.is_dict(node):
        raise ConfigError([f"{path} holds a list. A preset has lines of the form `key: value`."])
    built_in = CONF / path.parent.name / f"{path.stem}.yaml"
    if built_in.exists() and not built_in.samefile(path):
        warnings.warn(f"{path} is not used, because parallelx has a preset of that name. Rename it.", stacklevel=1)
    elif path.suffix == ".yml" and not path.with_suffix(".yaml").exists():
        package = re.search(r"^#\s*@package\s+(\S+)", text, re.MULTILINE)
        _store(path.parent.name, path.stem, OmegaConf.to_container(node), package[1] if package else None)
    return text


def _store(group: str, name: str, node: object, package: str | None = None) -> None:
    ConfigStore.instance().store(name, node, group=group, package=package)
    _stored.append((group, name))
