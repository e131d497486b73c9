import subprocess
import sys

import pytest
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser

from parallelx.config.compose import CONF, compose
from parallelx.jobs.reporting.cli import find_results, load_results
from tests.helpers import ROOT, check, command, passed

pytestmark = pytest.mark.slow


def jobs_of(experiment):
    """The overrides of each job in the experiment's sweep. Running them here saves starting a fork server."""
    swept = yaml.safe_load((CONF / "experiment" / f"{experiment}.yaml").read_text())["hydra"]["sweeper"]["params"]
    parsed = OverridesParser.create().parse_overrides([f"{key}={values}" for key, values in swept.items()])
    return [[f"experiment={experiment}", *overrides] for overrides in BasicSweeper.split_arguments(parsed, None)[0]]


def each_job(experiment, every=1):
    return pytest.mark.parametrize("overrides", jobs_of(experiment)[::every], ids=lambda each: " ".join(each[1:]))


@pytest.mark.sample("*batch_size=3")
@each_job("pipeline_inference")
def test_pipeline_inference(job, overrides):
    passed(job("model.size=tiny", *overrides))


def test_gpt2_generate(job):
    result = passed(job("experiment=gpt2_generate model.size=tiny"))
    # A twin's prompt has 8 tokens.
    assert max(map(len, result.output["token_ids"])) == 30 - 8


@pytest.mark.sample("task=train backend=torch", "task=generate backend=transformers")
@each_job("tensor_parallel")
def test_tensor_parallel(job, overrides):
    is_compiled = compose(overrides)[0].compile.name == "inductor"
    assert is_compiled == ("task=generate" in overrides)
    quick = "compile.name=aot_eager model.config.num_hidden_layers=1" if is_compiled else ""
    # transformers 5.17 refuses a vocabulary that the ranks do not divide, as a twin's is.
    passed(job(f"model.size=tiny model.config.vocab_size=102 {quick}", *overrides))


@pytest.mark.sample("backend=deepspeed_hybrid *", "backend=torch *")
@each_job("hybrid_engine", every=2)
def test_hybrid_engine(job, overrides):
    """A twin has no tokenizer, so both sets of prompts are the same job."""
    if "backend=torch" not in overrides:
        pytest.importorskip("deepspeed")
    # DeepSpeed refuses float16 on most processors.
    dtype = "float16" if "backend=torch" in overrides else "float32"
    result = job(f"model.size=tiny task.max_length=12 dtype={dtype}", *overrides)
    # The hybrid engine cannot start on every device, and then says why.
    if not ("backend=deepspeed_hybrid" in overrides and result.verdict == "unsupported"):
        passed(result)


def test_compile_suite_has_13_models_at_their_shapes():
    configs = [compose(overrides)[0] for overrides in jobs_of("compile_suite") if "task=train" in overrides]
    assert len({config.model.name for config in configs}) == 13
    for config in configs:
        assert (config.task.batch_size, config.task.seq_len) == tuple(config.model.benchmark.model_dump().values())
        assert (config.compile.name, config.model.weights) == ("inductor", "random")


def test_compile_suite_from_the_command_to_its_table(tmp_path):
    overrides = "experiment=compile_suite model=glob(distil*) model.size=tiny compile=aot_eager task=forward"
    status, output = command(f"{overrides} measure.repeats=1 wandb.mode=disabled hydra.sweep.dir=sweep", tmp_path)
    assert status == 0, output
    results, _ = load_results(find_results([tmp_path / "sweep"]))
    # Other tests may have taken the cores.
    timed = sum(result.metrics["timing_valid"] for result in results)
    assert (f"the geometric mean of {timed} job" in output) == bool(timed)
    assert [result.config["model"]["name"] for result in results] == ["distilbert", "distilgpt2"]
    assert all(check(result, "closeness").passed for result in results)
    script = [sys.executable, ROOT / "benchmarks" / "compile_suite.py", "--print", tmp_path / "sweep"]
    assert "| distilgpt2 (tiny) | forward | 4 x 16 | pass |" in subprocess.check_output(script, text=True)
