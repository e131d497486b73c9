import os
import subprocess
import sys
from pathlib import Path

import yaml
from safetensors.torch import load_file

from parallelx.config.schema import ModelConfig
from parallelx.models.spec import ModelSpec

ROOT = Path(__file__).parents[1]


def passed(result):
    assert result.verdict == "pass", f"{result.reason}\n{result.traceback or ''}"
    return result


def check(result, name):
    return next(check for check in result.checks if check.name == name)


def failed_checks(result):
    assert result.verdict == "fail", f"{result.verdict}: {result.reason}\n{result.traceback or ''}"
    return {check.name: check.where for check in result.checks if not check.passed}


def tensors(result):
    return load_file(result.folder / "tensors.safetensors")


def plan(result):
    return yaml.safe_load((result.folder / "plan.yaml").read_text())


def twin_spec(model_type, **config):
    return ModelSpec(ModelConfig(weights="random", size="tiny", dimensions={"model_type": model_type}, config=config))


def spec_of(result):
    return ModelSpec(ModelConfig(**result.config["model"]), result.config["seed"])


def start(arguments, folder, **options):
    """Starts Python in `folder`, as a user would."""
    environment = os.environ | {"PYTHONPATH": str(options.pop("path", ROOT)), "COLUMNS": "200"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, output


def command(overrides, folder, *more, module="parallelx"):
    return finish(start(["-m", module, *overrides.split(), *more], folder))


def torchrun(ranks, script, folder, *arguments):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    status, output = finish(start([*launch, script, *arguments], folder))
    assert status == 0, output
    return output
