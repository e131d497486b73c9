"""Runs what users do first on a GPU, then the benchmarks, tests and experiments, and writes one file with the outcome.

Each stage is a process of its own and this one imports only the standard library, so whatever breaks is reported.
"""

import argparse
import collections
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
# Seconds that an interrupted stage has to print what it has found.
GRACE = 10
# From the note of a hybrid engine that has started. One that has no kernels for a model passes without them.
INJECTED = "injected its kernels"
MACHINE = """
import importlib.metadata as metadata, platform, torch
from parallelx.utils import gpu
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())] if gpu.gpu_type() else []
wanted = {"torch", "transformers", "deepspeed", "peft", "triton", "wandb"}
print("python", platform.python_version(), "CUDA", torch.version.cuda)
print(*sorted({f"{each.name} {each.version}" for each in metadata.distributions() if each.name in wanted}), sep=", ")
print(*[f"GPU: {name}" for name in names] or [gpu.why_unusable() or "There is no GPU."], sep="\\n", flush=True)
import parallelx.api.run, parallelx.jobs.phases.rank
"""


@dataclass
class Stage:
    name: str
    # For Python. `{folder}` is the stage's own.
    arguments: list[str]
    # The most of the whole time limit that it may take, when all stages run.
    share: float = 1.0
    # Which of its cases are left out, and why.
    note: str = ""
    # It has failed unless it leaves jobs and each has one of these verdicts. Otherwise its exit status decides.
    verdicts: tuple[str, ...] = ()
    # Words that a note of one of its jobs must have.
    must_note: str = ""
    outcome: str = ""
    output: str = ""
    # Its table of measurements and targets.
    figures: str = ""
    seconds: float = 0.0


class Check:
    def __init__(self, seconds: float, folder: Path) -> None:
        self._limit, self._end, self._folder = seconds, time.monotonic() + seconds - GRACE, folder
        self._stopped = threading.Event()

    def stop(self, *_: object) -> None:
        self._stopped.set()

    def run(self, stage: Stage) -> None:
        start, folder = time.monotonic(), self._folder / stage.name.replace(" ", "-")
        end = min(self._end, start + stage.share * self._limit)
        if not stage.arguments or start >= end or self._stopped.is_set():
            stage.outcome = "not run: no time was left" if stage.arguments else "skipped"
            return
        folder.mkdir()
        command = [sys.executable, *(each.replace("{folder}", str(folder)) for each in stage.arguments)]
        with (folder / "output").open("wb") as output:
            status = self._status_of(command, output, end)
        stage.output, stage.seconds = (folder / "output").read_text(errors="replace"), time.monotonic() - start
        stage.figures = "\n\n".join(path.read_text() for path in folder.rglob("figures.md"))
        results = {path: json.loads(path.read_bytes()) for path in sorted(folder.rglob("result.json"))}
        stage.outcome = _outcome(stage, status, list(results.values()))
        _add_jobs(stage, folder, results, with_logs=status is None)
        print(f"{stage.name}: {stage.outcome} ({stage.seconds:.0f} s)", flush=True)

    def _status_of(self, command: list[str], output: object, end: float) -> int | None:
        """None if it had to be interrupted."""
        # DeepSpeed builds its kernels with the ninja beside this Python.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | OFFLINE | {"PATH": path, "PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "passive"}
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams) as process:
            while process.poll() is None and time.monotonic() < end and not self._stopped.wait(0.1):
                pass
            if process.returncode is not None:
                return process.returncode
            process.send_signal(signal.SIGINT)
            try:
                process.wait(GRACE)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        return None


def _outcome(stage: Stage, status: int | None, results: list[dict]) -> str:
    if status is None:
        return "OUT OF TIME"
    if not stage.verdicts:
        return "FAILED" if status else "ok"
    verdicts = {result["verdict"] for result in results}
    if not verdicts or verdicts.difference(stage.verdicts) or (status and verdicts == {"pass"}):
        return "FAILED"
    if stage.must_note and not any(stage.must_note in note for result in results for note in result["notes"]):
        return f'FAILED, as no note says "{stage.must_note}"'
    return "ok" if "pass" in verdicts else "skipped"


def _add_jobs(stage: Stage, folder: Path, results: dict[Path, dict], *, with_logs: bool) -> None:
    """Count the verdicts of the stage's jobs, and add the reason and traceback of each that did not pass."""
    counts = collections.Counter(result["verdict"] for result in results.values())
    for path, result in results.items():
        if result["verdict"] not in ("pass", "unverified"):
            job = f"{path.parent.relative_to(folder)}, {result['verdict']}"
            stage.output += f"\n{job}: {result['reason']}\n{result['traceback'] or ''}\n"
    for log in sorted(folder.rglob("logs/*.log")):
        if with_logs and log.parent.with_name("result.json") not in results:
            stage.output += f"\n{log.relative_to(folder)} ends:\n{log.read_text(errors='replace')[-3000:]}\n"
    if counts.keys() - {"unverified"}:
        stage.outcome += ": " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def first_uses(gpus: int) -> list[Stage]:
    """What users do first, the most telling first."""
    size = [] if gpus else ["model.size=tiny"]
    main_job = Stage("main job", _job("model=gpt2", "parallel=tp2", *size), 0.1, verdicts=("pass",))
    lora = Stage("lora run", _benchmark("lora"), 0.35, verdicts=("pass",))
    return [main_job, lora, _check(gpus), _hybrid_engine(gpus)]


def _check(gpus: int) -> Stage:
    ranks = 1 if gpus == 1 else 2
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    script = ["benchmarks/fsdp2_script.py"] if gpus else ["benchmarks/fsdp2_script.py", "--tiny"]
    arguments = ["-m", "parallelx", "check", "--out={folder}/checked", "--", sys.executable, *launch, *script]
    note = "on one rank, as NCCL needs a GPU for each" if gpus == 1 else ""
    return Stage("check of a script", arguments, 0.15, note, verdicts=("pass",))


def _hybrid_engine(gpus: int) -> Stage:
    job = ["model=llama-7b", "model.config.num_hidden_layers=2", "task=hybrid", "backend=deepspeed_hybrid"]
    job += ["parallel.zero=3", f"parallel.data={1 if gpus == 1 else 2}"]
    if gpus:
        return Stage("hybrid engine", _job(*job, "dtype=float16"), 0.2, verdicts=("pass",), must_note=INJECTED)
    if not _is_installed("deepspeed"):
        return Stage("hybrid engine", [], note="DeepSpeed is not installed")
    note = "its kernels need CUDA"
    return Stage("hybrid engine", _job(*job, "model.size=tiny"), 0.2, note, verdicts=("pass", "unsupported"))


def _job(*overrides: str) -> list[str]:
    return ["-m", "parallelx", *overrides, "model.weights=random", "hydra.run.dir='{folder}/job'"]


def benchmarks() -> list[Stage]:
    return [Stage(f"{work} benchmark", _benchmark(work), 0.15) for work in ("decode", "train")]


def _benchmark(work: str) -> list[str]:
    return ["benchmarks/gpu.py", work, "--folder", "{folder}"]


def tests(workers: int) -> Stage:
    if not _is_installed("pytest"):
        return Stage("tests", [], note="pytest is not installed")
    files = ["tests/gpu", "tests/compiling/test_cuda_graphs.py"]
    arguments = ["-m", "pytest", *files, "-m", "cuda", "-v", "-rs", "--tb=short", "-p", "no:cacheprovider"]
    if not _is_installed("xdist"):
        return Stage("tests", arguments, note="one at a time, as pytest-xdist is not installed")
    return Stage("tests", [*arguments, f"-n{workers}"])


def experiments(gpus: int) -> list[Stage]:
    hybrid = _experiment("hybrid_engine", "task.max_length=24")
    if not _is_installed("deepspeed"):
        hybrid.arguments.append("backend=torch")
        hybrid.note = "DeepSpeed's cases are skipped, as it is not installed"
    elif gpus == 0:
        hybrid.arguments.append("dtype=float32")
        hybrid.note = "in float32 and without DeepSpeed's kernels, which need CUDA"
    elif gpus == 1:
        hybrid.arguments.append("parallel.data=1")
        hybrid.note = "on one rank, as DeepSpeed needs a GPU for each"
    if gpus:
        # A sweep's exit status lets an engine that could not start pass as `unsupported`.
        hybrid.verdicts = ("pass",)
    # transformers 5.17 refuses a vocabulary that the ranks do not divide, as a twin's is.
    tensor_parallel = _experiment("tensor_parallel", "model.config.vocab_size=102")
    if gpus == 1:
        tensor_parallel.arguments.append("backend=torch")
        tensor_parallel.note = "backend=transformers is skipped, as it needs a GPU for each rank"
    compile_suite = _experiment("compile_suite", "model=bert,gpt2", "model.config.num_hidden_layers=2")
    compile_suite.note = "two of its 13 models"
    return [hybrid, tensor_parallel, compile_suite, _experiment("pipeline_inference"), _experiment("gpt2_generate")]


def _experiment(name: str, *overrides: str) -> Stage:
    common = ["model.size=tiny", "measure.repeats=1", "hydra.run.dir='{folder}/job'", "hydra.sweep.dir='{folder}/jobs'"]
    return Stage(f"experiment {name}", ["-m", "parallelx", f"experiment={name}", *common, *overrides])


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def summary(stages: list[Stage], gpus: int, seconds: float) -> str:
    what = f"on {gpus} GPU{'s' * (gpus > 1)}" if gpus else "REHEARSAL WITHOUT A GPU, which says nothing about one"
    rows = [
        f"{each.name:30} {each.seconds:4.0f} s  {each.outcome}" + f" ({each.note})" * bool(each.note) for each in stages
    ]
    figures = [each.figures for each in stages if each.figures]
    return "\n\n".join([f"parallelx GPU check, {what}; {seconds:.0f} s", "\n".join(rows), *figures])


def details(stage: Stage) -> str:
    command = "" if stage.arguments[0] == "-c" else f"$ python {' '.join(stage.arguments)}\n"
    return f"===== {stage.name}: {stage.outcome}\n{command}{stage.output}"


def main() -> None:
    arguments = argparse.ArgumentParser(prog="launch/gpu_check.sh", description=__doc__.partition("\n")[0])
    arguments.add_argument("only", nargs="*", help="run only the stages with one of these words in their name")
    arguments.add_argument("--output", type=Path, default=Path("outputs/gpu_check.txt"))
    arguments.add_argument("--minutes", type=float, default=30, help="stages still running then are interrupted")
    options = arguments.parse_args()
    machine = Stage("machine", ["-c", MACHINE], 0.2)
    names = [stage.name for stage in [machine, *first_uses(0), *benchmarks(), tests(1), *experiments(0)]]
    if unknown := [word for word in options.only if not any(word in name for name in names)]:
        arguments.error(f"no stage has {unknown[0]!r} in its name. They are: {', '.join(names)}")
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.open("a").close()
    except OSError as error:
        arguments.error(f"{error}. Choose another --output")

    def chosen(stages: list[Stage]) -> list[Stage]:
        return [each for each in stages if not options.only or any(word in each.name for word in options.only)]

    start, cores = time.monotonic(), len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        check = Check(60 * options.minutes, Path(folder))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, check.stop)
        check.run(machine)
        gpus = machine.output.count("GPU: ")
        timed = chosen([*first_uses(gpus), *benchmarks()])
        untimed = chosen([tests(min(8, max(1, cores // 2))), *experiments(gpus)])
        # The time of the stages that were not chosen goes to those that were.
        total = min(1.0, sum(stage.share for stage in [*timed, *untimed]))
        # These have the machine to themselves.
        for stage in timed:
            stage.share /= total
            check.run(stage)
        with ThreadPoolExecutor(max(2, cores // 2)) as pool:
            list(pool.map(check.run, untimed))
    stages = [machine, *timed, *untimed]
    head = summary(stages, gpus, time.monotonic() - start)
    options.output.write_text("\n\n".join([head, *(details(each) for each in stages if each.output)]), encoding="utf-8")
    print(f"\n{head}\n\nAll output is in {options.output}")
    sys.exit(not all(stage.outcome.startswith(("ok", "skipped")) for stage in stages))


if __name__ == "__main__":
    main()
