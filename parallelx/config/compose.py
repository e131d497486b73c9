"""Has Hydra compose the overrides, and reports every mistake in them."""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from parallelx.config.overrides import lenient, quoted
from parallelx.config.presets import CONF, offer_presets
from parallelx.config.schema import Config
from parallelx.config.validate import suggest, validate
from parallelx.errors import ConfigError, first_line

_EXTRA_FOR_PLUGIN = {"optuna": "optuna", "submitit_slurm": "slurm", "submitit_local": "slurm"}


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


def compose(
    overrides: list[str], *, config_dir: str | None = None, sweep: bool = False, cluster_ranks: int | None = None
) -> tuple[Config, DictConfig]:
    """Compose and validate the overrides, and return the typed config with Hydra's.

    Raises ConfigError with every problem. Of a sweep, every name is checked, and the first job's values.
    """
    with _own_hydra(overrides, config_dir) as search:
        problems: list[str] = []
        try:
            usable = [fixed for text in lenient(overrides) if (fixed := _checked(text, search, problems, sweep=sweep))]
            composed = hydra.compose("config", search + usable, return_hydra_config=True)
            if not (problems or composed.sweep.tasks):
                composed.sweep.tasks = _swept_tasks(overrides, composed)
            if sweep and not (problems or composed.sweep.swept):
                composed.sweep.swept = _swept_keys(overrides, composed)
            config = validate(plain(composed), cluster_ranks=cluster_ranks, combinations=not sweep)
        except ConfigError as error:
            problems += error.problems
        except RecursionError:
            problems.append("A preset's `defaults` lead back to itself. Take that entry out.")
        except (HydraException, OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
            problems.append(hydra_message(error.__cause__ or error))
    if problems:
        raise ConfigError(problems)
    return config, composed


def hydra_message(error: BaseException) -> str:
    """The error on one line, without the search path that Hydra appends."""
    return " ".join(str(error).split("Config search path")[0].split())


def asks_for_sweep(overrides: list[str], config_dir: str | None) -> bool:
    """Whether an experiment, or `hydra.mode`, makes this a multirun without -m. `compose` reports any mistake."""
    deciding = [text for text in lenient(overrides) if text.lstrip("+").startswith(("experiment=", "hydra.mode="))]
    if deciding:
        unusable = contextlib.suppress(HydraException, OmegaConfBaseException, ValueError)
        with _own_hydra(deciding, config_dir) as search, unusable:
            composed = hydra.compose("config", search + deciding, return_hydra_config=True)
            return str(composed.hydra.mode).endswith("MULTIRUN")
    return False


def sweep_overrides(overrides: list[str], composed: DictConfig) -> list[str]:
    """The overrides that tell each job of a sweep about the other jobs' tasks, and which keys are swept."""
    given = {text.lstrip("+").partition("=")[0] for text in overrides}
    lists = {"sweep.tasks": composed.sweep.tasks, "sweep.swept": [quoted(key) for key in composed.sweep.swept]}
    return [f"{key}=[{','.join(names)}]" for key, names in lists.items() if names and key not in given]


def _sweeper_overrides(overrides: list[str], composed: DictConfig) -> list[Override]:
    """The experiment's sweeps and then the command line, as the sweeper reads them."""
    params = composed.hydra.sweeper.get("params") or {}
    texts = [f"{key}={value}" for key, value in params.items()] + lenient(overrides)
    return OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(texts)


def _swept_keys(overrides: list[str], composed: DictConfig) -> list[str]:
    last = {each.key_or_group: each for each in _sweeper_overrides(overrides, composed)}
    return [key for key, each in last.items() if each.is_sweep_override()]


def _swept_tasks(overrides: list[str], composed: DictConfig) -> list[str]:
    """The tasks that the command line or the experiment sweeps over."""
    chosen = [each for each in _sweeper_overrides(overrides, composed) if each.key_or_group == "task"]
    return sorted({name for each in chosen if each.is_discrete_sweep() for name in each.sweep_string_iterator()})


def config_folder(config_dir: str | None) -> Path | None:
    """The user's own presets. Raises ConfigError if the folder does not exist."""
    folder = Path(os.path.expanduser(config_dir)).resolve() if config_dir else None
    if folder and not folder.is_dir():
        raise ConfigError([f"--config-dir {config_dir} is not a folder. A relative path starts at the working folder."])
    return folder


def _checked(text: str, search: list[str], problems: list[str], *, sweep: bool) -> str | None:
    """Rewrite one override so that Hydra composes it, or add to `problems` and return None.

    Of a sweep it keeps the first value. An unknown key is forced in with ++, since the schema explains it better.
    """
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
            if override.is_discrete_sweep():
                problems.append(f"{text} matches nothing.")
            return None
        first = f"{text.partition('=')[0]}={values[0]}"
    else:
        values = [str(override.value())] if isinstance(override.value(), str | int | float) else []
    # Each look-up copies Hydra's whole repository, and a key with a dot is no group.
    if "." not in key and (
        options := loader.get_group_options(key, config_name="config" if search else None, overrides=search)
    ):
        unknown = [value for value in values if value not in options]
        problems += [f"{key}={value} does not exist. {_fix(key, value, options)}" for value in unknown]
        return None if unknown else first
    return first if override.is_delete() or key.startswith(("hydra.", "backend.")) else f"++{first.lstrip('+')}"


def _fix(group: str, value: str, options: list[str]) -> str:
    if group.startswith("hydra/") and value in _EXTRA_FOR_PLUGIN:
        return f"Install it with: pip install 'parallelx[{_EXTRA_FOR_PLUGIN[value]}]'"
    if group == "parallel" and "fsdp" in value and re.search("zero[01]", value):
        return f"FSDP is ZeRO 2 or 3. Write parallel={value.replace('fsdp', 'dp')}."
    if group == "parallel" and re.search(r"\d", value):
        # The closest name would be another algorithm.
        return (
            "A layout's name lists each axis (dp or fsdp, cp, ep, tp, pp) once with its size, as in fsdp2_tp2, "
            "dp4_zero1 or tp2_sp."
        )
    suggestion = suggest(value, options, group + "={}")
    if group == "model":
        suggestion += " For any other model, give its hub id or its folder: model=ORG/NAME, model=./folder."
    return suggestion


@contextlib.contextmanager
def _own_hydra(overrides: list[str], config_dir: str | None) -> Iterator[list[str]]:
    """Initialise Hydra on conf/ for the block, then restore the caller's, which may be a Hydra application.

    It yields the override that adds the user's presets, if there are any.
    """
    folder = config_folder(config_dir)
    offer_presets(overrides, folder)
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), job_name="parallelx", version_base="1.3"):
            yield [f"hydra.searchpath=[{quoted(f'file://{folder}')}]"] if folder else []
    finally:
        GlobalHydra.instance().hydra = outer
