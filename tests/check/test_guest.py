"""The script's Python needs nothing of ours."""

import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import passed
from tests.planted.everyday import CORRECT
from tests.planted.scripts import check

pytestmark = pytest.mark.slow


def _needed_by(name):
    needs = map(Requirement, metadata.requires(name) or [])
    direct = {each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})}
    return {name}.union(*map(_needed_by, direct))


def test_a_python_that_has_only_torch(tmp_path):
    venv.create(home := tmp_path / "bare", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    for distribution in map(metadata.distribution, _needed_by("torch")):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    python, before = str(home / "bin/python"), sorted(packages.iterdir())
    for name in ("numpy", "cloudpickle", "transformers", "parallelx"):
        assert subprocess.run([python, "-I", "-c", f"import {name}"], capture_output=True).returncode
    result = passed(check([python, *CORRECT["nanoGPT"].command(tmp_path)[1:]], tmp_path, cold=True, path=""))
    assert {"outputs", "gradients", "loss", "targets", "weights"} <= {each.name for each in result.checks}
    assert sorted(packages.iterdir()) == before
