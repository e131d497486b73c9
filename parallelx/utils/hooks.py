"""Tells the hooks that only watch a module from those that may change what it computes."""

import functools
from collections.abc import Callable, Mapping


class WatchingHook(functools.partial):
    """A hook that leaves every value as it is, such as the verdict's."""


def changing_hooks(hooks: Mapping[int, Callable]) -> list[int]:
    """The ids of those of a module's hooks that are not known only to watch."""
    return [key for key, hook in hooks.items() if not isinstance(hook, WatchingHook)]
