"""The `sitecustomize` of every Python that the checked command starts. It is copied into the record folder.

It must load in any version of Python, since a command may run other programs than its script.
"""

import importlib.machinery
import json
import os
import sys


class _Lender:
    """Finds one package, and nothing else, in the folder where the check itself has it."""

    def __init__(self, name: str, folder: str) -> None:
        self._name, self._folder = name, folder

    def find_spec(self, name: str, *_: object) -> object:
        return importlib.machinery.PathFinder.find_spec(name, [self._folder]) if name == self._name else None


def _watch(folder: str) -> None:
    with open(os.path.join(folder, "settings.json")) as file:
        settings = json.load(file)
    # The record's two ends must be of one version. cloudpickle is pure Python, and the script's own serves as well.
    sys.meta_path.insert(0, _Lender("parallelx", settings["root"]))  # type: ignore[arg-type]
    sys.meta_path.append(_Lender("cloudpickle", settings["cloudpickle_root"]))  # type: ignore[arg-type]
    from parallelx.check.watch import patches

    patches.install(folder)


def _run_hidden_sitecustomize() -> None:
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    _folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    if sys.version_info >= (3, 11):  # noqa: UP036
        _watch(_folder)
    _run_hidden_sitecustomize()
