"""Hydra's side of the config: where conf/ is, and composing overrides with every mistake in them reported."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from parallelx.config.schema import Config
from parallelx.config.validate import suggest, validate
from parallelx.errors import ConfigError, first_line

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_OPEN_SECTIONS = ("model.config.", "model.dimensions.", "task.options.", "optimizer.", "data.tokenizer.")


def new_folder() -> str:
    """A new output folder's path, from the time. A random suffix keeps jobs that start in the same second apart."""
    return f"outputs/{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(2)}"


ConfigStore.instance().store(name="schema", node=Config().model_dump())
OmegaConf.register_new_resolver("parallelx.new_folder", new_folder, use_cache=True, replace=True)
OmegaConf.register_new_resolver(
    "parallelx.if_equal", lambda value, wanted, then, otherwise: then if value == wanted else otherwise, replace=True
)


def plain(config: DictConfig) -> dict[str, Any]:
    """The job's part of a composed config, with interpolations resolved."""
    try:
        values = {key: config[key] for key in config if key != "hydra"}
        return {
            str(key): OmegaConf.to_container(v, resolve=True) if OmegaConf.is_config(v) else v
            for key, v in values.items()
        }
    except OmegaConfBaseException as error:
        fix = r"To mean the characters ${, write \${."
        raise ConfigError([f"{error.full_key} cannot be resolved ({first_line(error)}). {fix}"]) from error


def lenient(overrides: list[str]) -> list[str]:
    """Rewrite overrides as users would write them into those that Hydra takes.

    Hydra insists on + for a new key and refuses it for a known one, where users cannot know which is right.
    """
    rewritten = []
    for override in overrides:
        bare = override.lstrip("+")
        if bare.startswith("model=") and (models := _checkpoints(bare.removeprefix("model="))):
            rewritten += ["model=auto", f"model.name_or_path={','.join(models)}"]
        elif bare.startswith(_OPEN_SECTIONS):
            rewritten.append(f"++{bare}")
        else:
            rewritten.append(bare if bare.startswith("experiment=") else override)
    return rewritten


def _checkpoints(value: str) -> list[str]:
    """The hub ids or folders in `model=value`, quoted for Hydra. None, if it names presets."""
    value = value[1:-1] if value[:1] in "'\"" and value[:1] == value[-1:] else value
    names = [value] if Path(value).is_dir() else value.split(",")
    is_checkpoint = (
        "/" in name or (Path(name, "config.json").exists() and not (CONF / "model" / f"{name}.yaml").exists())
        for name in names
    )
    return [QuotedString(name, Quote.single).with_quotes() for name in names] if all(is_checkpoint) else []


def compose(
    overrides: list[str], *, config_dir: str | None = None, sweep: bool = False, cluster_ranks: int | None = None
) -> tuple[Config, DictConfig]:
    """Compose and validate the overrides, and return the typed config with Hydra's.

    Raises ConfigError with every problem. Of a sweep, every name is checked, and the first job's values.
    """
    with _own_hydra():
        search = _search_path(config_dir)
        problems: list[str] = []
        try:
            usable = [fixed for text in lenient(overrides) if (fixed := _checked(text, search, problems, sweep=sweep))]
            composed = hydra.compose("config", search + usable, return_hydra_config=True)
            config = validate(plain(composed), cluster_ranks=cluster_ranks, combinations=not sweep)
        except ConfigError as error:
            problems += error.problems
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            problems.append(" ".join(str(error.__cause__ or error).split("Config search path")[0].split()))
    if problems:
        raise ConfigError(problems)
    return config, composed


def asks_for_sweep(overrides: list[str], config_dir: str | None) -> bool:
    """Whether an experiment, or `hydra.mode`, makes this a multirun without -m. `compose` reports any mistake."""
    deciding = [text for text in lenient(overrides) if text.lstrip("+").startswith(("experiment=", "hydra.mode="))]
    if deciding:
        with _own_hydra(), contextlib.suppress(HydraException, OmegaConfBaseException, ValueError):
            composed = hydra.compose("config", _search_path(config_dir) + deciding, return_hydra_config=True)
            return str(composed.hydra.mode).endswith("MULTIRUN")
    return False


def _search_path(config_dir: str | None) -> list[str]:
    return [f"hydra.searchpath=['file://{Path(config_dir).resolve()}']"] if config_dir else []


def _checked(text: str, search: list[str], problems: list[str], *, sweep: bool) -> str | None:
    """A form of one override that Hydra will compose, leaving a mistaken key for the schema to explain."""
    loader = GlobalHydra.instance().config_loader()
    try:
        (override,) = OverridesParser.create(loader).parse_overrides([text])
    except HydraException:
        problems.append(
            f"{text} is not of the form key=value. Quote text for both the shell and Hydra: 'key=\"a, b?\"'."
        )
        return None
    key, first = override.key_or_group, text
    if override.is_sweep_override():
        values = list(override.sweep_string_iterator()) if override.is_discrete_sweep() else []
        if not sweep:
            problems.append(f"{text} gives several values. Add -m to run them all, or quote it: '{key}=\"a, b\"'.")
        if not values:
            problems += [f"{text} matches nothing."] * override.is_discrete_sweep()
            return None
        first = f"{text.partition('=')[0]}={values[0]}"
    else:
        values = [str(override.value())] if isinstance(override.value(), str | int | float) else []
    # Each look-up copies Hydra's whole repository, and a key with a dot is no group.
    if "." not in key and (
        options := loader.get_group_options(key, config_name="config" if search else None, overrides=search)
    ):
        unknown = [value for value in values if value not in options]
        hub_hint = " For any other model, give its hub id or its folder: model=ORG/NAME, model=./folder." * (
            key == "model"
        )
        problems += [
            f"{key}={value} does not exist. {suggest(value, options, key + '={}')}{hub_hint}" for value in unknown
        ]
        return None if unknown else first
    return first if override.is_delete() or key.startswith(("hydra.", "backend.")) else f"++{first.lstrip('+')}"


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Initialise Hydra on our conf/ for the block, then restore the caller's, which may be a Hydra application."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), job_name="parallelx", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer
