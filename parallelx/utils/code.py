"""Whose code a module holds, and which names a function's code uses."""

import functools
import site
import sys
import sysconfig
from types import CodeType

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


@functools.cache
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code names, in its inner functions too."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def is_our_module(module: str) -> bool:
    return module.startswith("parallelx.")


@functools.cache
def is_users_module(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or bool(file and not file.startswith(LIBRARY_FOLDERS) and not is_our_module(module))
