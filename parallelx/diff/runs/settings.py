"""Compares two runs' settings, and what their checks have switched off and so could not see at work."""

import collections

from parallelx.check.kept import KeptStep
from parallelx.diff.findings import Differences, both
from parallelx.diff.runs.matching import StepPair
from parallelx.diff.runs.record import Record
from parallelx.models.randomness import RATE
from parallelx.models.settings import differing


def compare_settings(first: StepPair, found: Differences) -> None:
    a, b = first.a, first.b
    places = _config_differences(a, b) + _dropout_differences(a, b)
    for name, one, other in differing(a.run.batch_norms, b.run.batch_norms):
        places.append((name, both(one or "in evaluation mode", other or "in evaluation mode")))
    if a.run.batch_norms and not places and _micro_batches(first.one) != _micro_batches(first.other):
        name, kind = next(iter(a.run.batch_norms.items()))
        seen = "batch norm takes its statistics from each micro-batch, and the two runs split their rows differently"
        if kind.startswith("Sync"):
            found.gaps.append("The check froze SyncBatchNorm. It matches only if the accumulation steps are equal.")
        else:
            places.append((name, seen))
    if places:
        found.differ_first("settings", places)
    else:
        found.same("settings", None)


def compare_random_states(first: StepPair, found: Differences) -> None:
    a, b = first.a.run, first.b.run
    is_resume = first.one is a.steps[0] and first.other is b.steps[0] and a.skipped != b.skipped and a.setup == b.setup
    if is_resume and (a.dropout or a.functional_dropout) and a.random_state != b.random_state:
        found.gaps.append(
            f"torch's random state differs as step {first.number} starts, so with dropout on the runs diverge there. "
            "Save and restore it with the checkpoint."
        )


def _config_differences(a: Record, b: Record) -> list[tuple[str, str]]:
    """Two versions of transformers may spell one setting in two ways, so there only numbers are compared."""
    changed = [each for each in differing(a.run.settings, b.run.settings) if not RATE.search(each[0])]
    if not _have_one_version(a, b):
        changed = [each for each in changed if all(type(value) in (int, float) for value in each[1:])]
    have_configs = a.run.settings and b.run.settings
    return [(f"config.{key}", both(one, other)) for key, one, other in changed if have_configs]


def _dropout_differences(a: Record, b: Record) -> list[tuple[str, str]]:
    """Other classes may keep the same rates elsewhere, so those are compared by module only if all else is alike."""
    one, other = a.run.dropout, b.run.dropout
    modules = [{name for row in each.run.steps[0].rows for name in row.modules} for each in (a, b)]
    are_alike = _have_one_version(a, b) and modules[0] == modules[1]
    places = [(f"the dropout {name}", both(x or 0, y or 0)) for name, x, y in differing(one, other)]
    places = places if are_alike or set(one.values()) != set(other.values()) else []
    functional = [each.run.functional_dropout for each in (a, b)]
    if None not in functional and functional[0] != functional[1]:
        places.append(("the dropout in functions, such as attention's", both(*(each or 0 for each in functional))))
    return places


def _have_one_version(a: Record, b: Record) -> bool:
    return a.run.versions.get("transformers") == b.run.versions.get("transformers")


def _micro_batches(step: KeptStep) -> set[frozenset[str]]:
    keys = collections.defaultdict(set)
    for row in step.rows:
        keys[row.micro_batch].add(row.key)
    return set(map(frozenset, keys.values()))
