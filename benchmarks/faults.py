"""Plants faults, and counts how many the verdict catches and locates, beside two usual ways of checking."""

import sys

import torch
from grid import fill, parser, run_grid, table, twin
from planted import general, reported, sixteen_bits
from planted.tools import FAULTS, Fault
from safetensors.torch import load_file

from parallelx.result import Result

GROUPS = {"Reported against other engines": reported, "Only in 16 bits": sixteen_bits, "Others": general}
# For float32 and for 16 bits: a tolerance for the loss at each step, and `rtol` and `atol` for the logits.
LOSS_TOLERANCE, LOGITS_TOLERANCE = (1e-3, 1e-2), (1e-4, 5e-2)


def main() -> int:
    options = parser(__doc__, "faults").parse_args()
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
    fill("verdict.md", "faults", "\n".join(lines))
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
