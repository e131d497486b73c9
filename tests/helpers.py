import os

import yaml
from safetensors.torch import load_file

from parallelx.config.schema import ModelConfig
from parallelx.models.spec import ModelSpec
from tests.warm import ROOT, start_python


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


def start(arguments, folder, *, path=ROOT, cold=None, **options):
    """Starts Python in `folder`, as a user would. By default a script starts cold, and a module warm (tests/warm/)."""
    environment = os.environ | {"PYTHONPATH": str(path), "COLUMNS": "200"}
    if cold is None:
        cold = arguments[0] != "-m"
    return start_python(arguments, folder, environment, cold=cold, **options)


def finish(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, output


def command(overrides, folder, *more, module="parallelx", cold=False):
    return finish(start(["-m", module, *overrides.split(), *more], folder, cold=cold))


def torchrun(ranks, script, folder, *arguments, cold=False):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    status, output = finish(start([*launch, script, *arguments], folder, cold=cold))
    assert status == 0, output
    return output
