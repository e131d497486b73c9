"""Plants faults in jobs and in plain training scripts, and counts how many the verdict catches and explains."""

import argparse
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from grid import fill, parser, run_grid, table, twin
from safetensors.torch import load_file

from parallelx.result import Result
from tests.planted import axes, everyday, general, reported, scripts, sixteen_bits
from tests.planted.tools import FAULTS, Fault

GROUPS = {
    "Reported against other engines": reported,
    "On the context, sequence and expert axes": axes,
    "Only in 16 bits": sixteen_bits,
    "Others": general,
}
# For float32 and for 16 bits: a tolerance for the loss at each step, and `rtol` and `atol` for the logits.
LOSS_TOLERANCE, LOGITS_TOLERANCE = (1e-3, 1e-2), (1e-4, 5e-2)


def main() -> int:
    arguments = parser(__doc__, "faults")
    arguments.add_argument("--only", choices=["jobs", "scripts"])
    arguments.add_argument("--cold", action="store_true", help="start each script's Pythons anew, and not as forks")
    options = arguments.parse_args()
    parts = {"jobs": in_jobs, "scripts": in_scripts}
    return max(run(options) for name, run in parts.items() if options.only in (None, name))


def in_scripts(options: argparse.Namespace) -> int:
    """Each correct script must get its verdict from `parallelx check`, and each faulty one its diagnosis alone."""
    dtypes, correct, faulty = (
        ("float32", "bfloat16"),
        scripts.CORRECT | everyday.CORRECT,
        scripts.FAULTY | everyday.FAULTY,
    )
    if lacking := sorted({each.needs for each in [*correct.values(), *faulty.values()] if not each.can_run}):
        sys.exit(f"The scripts need {', '.join(lacking)}. Install that beside parallelx.")
    groups = {
        "Correct": [(name, script, dtype) for name, script in correct.items() for dtype in dtypes],
        "With one fault": [(name, script, dtype) for name, script in faulty.items() for dtype in dtypes],
        "With a fault of the engine": [(name, *pair) for name, pair in scripts.IN_ENGINES.items()],
    }

    def is_right(name: str, script: scripts.Script, dtype: str) -> bool:
        folder = options.folder / "scripts" / re.sub(r"\W+", "-", f"{name} {dtype}")
        result = Result.load(folder / "checked") if (folder / "checked/result.json").exists() else None
        if result is None or (options.retry and not script.is_right(result)):
            result = script.check(folder, dtype, cold=options.cold)
        print(f"{result.verdict:11} {name} {dtype} {result.reason or ''}", flush=True)
        environments.append(result.environment)
        return script.is_right(result)

    rows, wrong, environments = [], [], []
    with ThreadPoolExecutor(options.workers) as pool:
        for title, runs in groups.items():
            outcomes = list(pool.map(is_right, *zip(*runs, strict=True)))
            rows.append([title, str(len({name for name, *_ in runs})), str(len(runs)), str(sum(outcomes))])
            wrong += [f"{name} in {dtype}" for (name, _, dtype), right in zip(runs, outcomes, strict=True) if not right]
    header = ["Scripts", "Number", "Runs", "With the right verdict and diagnosis"]
    fill("check.md", "scripts", f"{table(header, rows)}\n\nWrong: {', '.join(wrong) or 'none'}.", environments)
    return int(bool(wrong))


def in_jobs(options: argparse.Namespace) -> int:
    """Beside two usual ways of checking."""
    jobs = {}
    for name, fault in FAULTS.items():
        model, *overrides = fault.job.split()
        jobs[f"{plain_name(fault)}/{name}"] = [*twin(model), *overrides, "save_tensors=true", f"patch={fault.patch}"]
        # What the baselines compare with: the same job on one device, with no fault.
        whole = [each for each in overrides if not each.startswith("parallel=")]
        jobs[f"{plain_name(fault)}/plain"] = [*twin(model), *whole, "save_tensors=true", "verify=false"]
    results = run_grid(jobs, options)
    outcomes = {
        name: outcome(fault, results[f"{plain_name(fault)}/{name}"], results[f"{plain_name(fault)}/plain"])
        for name, fault in FAULTS.items()
    }
    groups = {
        title: [outcomes[name] for name, fault in FAULTS.items() if fault.patch.startswith(module.__name__)]
        for title, module in GROUPS.items()
    } | {"All": list(outcomes.values())}
    rows = [
        [title, str(len(found)), *(count([each[way] for each in found]) for way in found[0])]
        for title, found in groups.items()
    ]
    lines = [table(["Faults", "Planted", *next(iter(outcomes.values()))], rows), ""]
    missed = [name for name, found in outcomes.items() if not found["Caught"]]
    unlocated = [name for name, found in outcomes.items() if found["Caught"] and not found["Located"]]
    for title, names in (("Missed", missed), ("Caught but not located", unlocated)):
        lines.append(f"{title}: {', '.join(f'`{name}`' for name in names) or 'none'}.")
    print("\n".join(lines))
    fill("faults.md", "faults", "\n".join(lines), [result.environment for result in results.values()])
    return int(len(missed) > 0.05 * len(FAULTS))


def plain_name(fault: Fault) -> str:
    words = [word.rpartition(".")[2] if word.startswith("model.") else word for word in fault.job.split()]
    return "-".join(word.replace("=", "_") for word in words if not word.startswith("parallel="))


def outcome(fault: Fault, result: Result, plain: Result) -> dict[str, bool | None]:
    """None where a way of checking does not apply, as a loss curve does not to inference."""
    if result.verdict not in ("pass", "fail") or not plain.succeeded:
        raise SystemExit(f"{fault.patch} did not run: {result.reason or plain.reason}")
    is_coarse = "16" in result.config["dtype"]
    losses = [torch.tensor([step.loss or torch.nan for step in each.steps]) for each in (result, plain)]
    ours, expected = (load_file(each.folder / "tensors.safetensors")["logits"].float() for each in (result, plain))
    close = LOGITS_TOLERANCE[is_coarse]
    return {
        "Caught": result.verdict == "fail",
        "Located": result.verdict == "fail" and fault.place in str(result.reason),
        "By loss curves": not torch.allclose(*losses, LOSS_TOLERANCE[is_coarse], 0) if result.steps else None,
        "By `allclose` on the logits": ours.shape != expected.shape or not torch.allclose(ours, expected, close, close),
    }


def count(found: list[bool | None]) -> str:
    tried = [each for each in found if each is not None]
    return str(sum(tried)) + (f" of {len(tried)}" if len(tried) < len(found) else "")


if __name__ == "__main__":
    sys.exit(main())
