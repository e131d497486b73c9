"""A hook whose name is gone must be reported, with the library's version."""

import importlib
import pkgutil
import sys
from importlib import metadata
from unittest.mock import Mock

import pytest

from parallelx.check.watch import call_hooks, construction, guards, imports, patches, step_hooks
from parallelx.check.watch.process import Process
from parallelx.errors import Unsupported


@pytest.mark.versions
@pytest.mark.slow
def test_every_name_that_is_hooked_or_read_exists(monkeypatch):
    paths = []
    for module in (call_hooks, construction, guards, step_hooks):
        monkeypatch.setattr(module, "wrap", lambda path, _: paths.append(path))
        monkeypatch.setattr(module, "after_import", Mock())
    call_hooks.CallHooks(Mock()).install()
    step_hooks.StepHooks(Mock()).install()
    construction.Construction().install()
    guards.install(Mock())
    assert len(paths) > 37 and all(callable(pkgutil.resolve_name(path)) for path in paths)
    for path in patches._MARKS:
        importlib.import_module(path.partition(":")[0])
        imports.expect_mention(path)


@pytest.mark.parametrize(
    ("hook", "name"),
    [
        (lambda: imports.wrap("yaml.loader:SafeLoader.gone", print), "yaml.loader.SafeLoader.gone"),
        (lambda: imports.wrap("yaml.moved:load", print), "yaml.moved"),
        (lambda: imports.after_import("yaml.loader", lambda module: module.gone), "yaml.loader.gone"),
        (lambda: imports.expect_mention("yaml.loader:_gone"), "yaml.loader._gone"),
    ],
)
def test_a_missing_name_is_reported(hook, name):
    importlib.import_module("yaml")
    with pytest.raises(Unsupported, match=f"has no {name},"):
        hook()


@pytest.mark.parametrize(("since", "is_reported"), [((99, 0), False), ((1, 0), True)])
def test_a_name_may_be_missing_only_from_versions_before_its_own(since, is_reported, monkeypatch):
    reported = []
    monkeypatch.setitem(imports._SINCE, "torch.nn.later", since)
    monkeypatch.setattr(imports._finder(), "report", reported.append)
    importlib.import_module("torch")
    imports.wrap("torch.nn.later:hook", print)
    assert bool(reported) == is_reported


def test_a_private_attribute_that_is_gone_names_the_version():
    import torch

    process = Process(Mock())
    process.watcher, process.halt = Mock(), Mock(side_effect=SystemExit)
    with pytest.raises(SystemExit), process.recording():
        torch.Size()._gone  # noqa: B018
    (end,) = process.halt.call_args.args
    assert end.verdict == "unsupported" and f"torch {metadata.version('torch')} has no torch.Size._gone" in end.reason


def test_a_script_whose_library_lacks_a_hook_is_unsupported(checked, tmp_path):
    for name in ("__init__.py", "peft_model.py", "../peft-99.0.dist-info/METADATA"):
        (tmp_path / "peft" / name).resolve().parent.mkdir(exist_ok=True)
        (tmp_path / "peft" / name).resolve().write_text("Name: peft\nVersion: 99.0\n" * name.endswith("METADATA"))
    result = checked("import peft.peft_model", head=False, command=[sys.executable])
    assert (
        result.verdict == "unsupported"
        and "peft 99.0 has no peft.peft_model.PeftModel.save_pretrained" in result.reason
    )
