"""Which Python the scripts in launch/ use, and what they install. Each test has a copy of launch/ and no network."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.helpers import ROOT

# Stands in for an environment's Python. It records pip's arguments, and is the real one for all else.
RECORDING_PIP = f"""#!/bin/sh
[ "$2" = pip ] && echo "$@" >> "$0.pip" || exec '{sys.executable}' "$@"
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "launch", root / "launch")
    shutil.copy(ROOT / "pyproject.toml", root)
    (root / "parallelx").mkdir()
    (root / "parallelx/__init__.py").touch()
    (root / "parallelx/__main__.py").write_text("import sys; print(sys.executable, __file__)")
    return root


def launch(script, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PARALLELX_")}
    options = {"cwd": script.parents[2], "env": environment | variables, "capture_output": True, "text": True}
    return subprocess.run([script, *arguments], **options)


def recording_environment(folder):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/python").write_text(RECORDING_PIP)
    (folder / "bin/python").chmod(0o755)
    return folder / "bin/python.pip"


def test_a_given_python_runs_the_checkout_and_nothing_is_installed(checkout):
    done = launch(checkout / "launch/run.sh", PARALLELX_PYTHON=sys.executable)
    assert done.stdout.strip() == f"{sys.executable} {checkout}/parallelx/__main__.py", done.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.parametrize("wrong", ["missing/python", ".", "true"])
def test_what_is_no_python_is_refused(checkout, wrong):
    done = launch(checkout / "launch/run.sh", PARALLELX_PYTHON=wrong)
    assert done.returncode == 1
    assert f"PARALLELX_PYTHON={wrong} is not Python 3.11 or later" in done.stderr


def test_the_installation_runs_once_and_asks_for_no_particular_build_of_torch(checkout):
    calls = recording_environment(checkout / ".venv")
    for _ in range(2):
        assert launch(checkout / "launch/run.sh", "--cfg", "job").returncode == 0
    torch, _ = calls.read_text().splitlines()
    assert re.fullmatch(r"-m pip install --constraint .*pins.txt torch==[\d.]+", torch)


def test_every_dependency_has_a_lower_bound_and_test_lowest_installs_it(checkout):
    recording_environment(checkout.parent / "lowest")
    (checkout / "launch/test.sh").write_text('#!/bin/sh\necho "$PARALLELX_PYTHON" "$@"')
    done = launch(checkout / "launch/test_lowest.sh", "-x", PARALLELX_LOWEST_VENV="lowest")
    assert done.stdout.strip() == f"{checkout.parent}/lowest/bin/python -x", done.stderr

    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = file["project"]["optional-dependencies"].values()
    listed = [file["build-system"]["requires"], file["project"]["dependencies"], *extras]
    bounds = [requirement.partition(",")[0].replace(">=", "==") for each in listed for requirement in each]
    assert (checkout.parent / "lowest/pins.txt").read_text().split() == bounds


def test_test_newest_asks_for_the_last_admitted_minor_versions(checkout):
    calls = recording_environment(checkout.parent / "newest")
    (checkout / "launch/test.sh").write_text('#!/bin/sh\necho "$PARALLELX_PYTHON" "$@"')
    project = checkout / "pyproject.toml"
    project.write_text(re.sub(r'"torch>=.*"', '"torch>=2.3,<2.20"', project.read_text()))
    done = launch(checkout / "launch/test_newest.sh", "-x", PARALLELX_NEWEST_VENV="newest")
    assert done.stdout.strip() == f"{checkout.parent}/newest/bin/python -x", done.stderr
    pins = dict(re.findall(r"(.*)==(.*)", (checkout.parent / "newest/pins.txt").read_text()))
    assert pins["torch"] == "2.19.*" and {"transformers", "peft", "deepspeed"} <= pins.keys()
    assert "--upgrade" in calls.read_text()


@pytest.mark.parametrize(("asked", "flags"), [("", []), ("6", ["--cpus-per-task=6"])])
def test_slurms_tasks_get_all_of_the_jobs_cpus_unless_it_asked_for_a_number(checkout, asked, flags):
    """With --cpus-per-task, srun confines the step to that many, also on a node that the job has to itself."""
    srun = checkout / "srun"
    srun.write_text('#!/bin/sh\necho "$@"')
    for script in (srun, checkout / "launch/slurm.sbatch"):
        script.chmod(0o755)
    job = {"SLURM_SUBMIT_DIR": str(checkout), "SLURM_CPUS_PER_TASK": asked, "PATH": f"{checkout}:{os.environ['PATH']}"}
    done = launch(checkout / "launch/slurm.sbatch", "model=gpt2", PARALLELX_PYTHON=sys.executable, **job)
    assert done.stdout.endswith("-m parallelx model=gpt2\n"), done.stderr
    assert re.findall(r"--cpus-per-task\S*", done.stdout) == flags
