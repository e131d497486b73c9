"""`wrap` passes over a name that is missing, so a rename in parallelx would switch a hook off without a word."""

import pkgutil
from unittest.mock import Mock

from parallelx.check.watch import guards, patches


def test_every_function_of_ours_that_is_hooked_exists(monkeypatch):
    paths = []
    for module in (patches, guards):
        monkeypatch.setattr(module, "wrap", lambda path, _: paths.append(path))
        monkeypatch.setattr(module, "after_import", Mock())
    patches._Calls(Mock()).install()
    patches._Steps(Mock()).install()
    guards.install(Mock())
    ours = [path for path in paths if path.startswith("parallelx.")]
    assert ours and all(callable(pkgutil.resolve_name(path)) for path in ours)
