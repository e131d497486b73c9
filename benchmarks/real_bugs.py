"""`parallelx check` on silent training bugs of released libraries: the faulty release must fail, and the mended pass.

The scripts are in real_bugs/. Each release has an environment of its own, which has no parallelx.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from grid import fill, table

from parallelx.result import Result
from tests.planted.scripts import Script, check

SCRIPTS = Path(__file__).resolve().with_suffix("")
# The large packages are installed once, and every environment sees them.
SHARED = ["torch==2.13.0", "numpy==2.4.6", "pandas==2.3.3", "pyarrow==21.0.0"]


@dataclass(frozen=True)
class Bug:
    wrong: str
    source: str
    library: str
    faulty: str
    mended: str
    # The pins that both releases are installed with.
    beside: str
    # The diagnosis that the faulty release must get.
    fault: str = ""
    ranks: int = 1

    def pins(self, release: str) -> list[str]:
        return sorted([f"{self.library}=={release}", *self.beside.split()])

    def is_found(self, result: Result) -> bool:
        return result.verdict == "fail" and self.fault in diagnoses(result)

    def citation(self) -> str:
        *_, repository, _, number = self.source.split("/")
        return f"[{repository}#{number}]({self.source})"


BUGS = {
    "accumulation": Bug(
        "`Trainer` averages the means of the accumulated micro-batches",
        "https://github.com/huggingface/transformers/pull/34191",
        *("transformers", "4.45.2", "4.46.3"),
        beside="accelerate==1.1.1",
        fault="mean of means",
    ),
    "undivided_loss": Bug(
        "`Trainer` sums a classifier's accumulated losses",
        "https://github.com/huggingface/transformers/pull/35207",
        *("transformers", "4.47.1", "4.48.0"),
        beside="accelerate==1.2.1",
        fault="scaled by the accumulation steps",
    ),
    "trainer_with_deepspeed": Bug(
        "`Trainer` and DeepSpeed both divide by the accumulation steps",
        "https://github.com/huggingface/transformers/pull/35808",
        *("transformers", "4.48.3", "4.49.0"),
        beside="accelerate==1.10.1 deepspeed==0.16.9",
        fault="scaled by the accumulation steps",
        ranks=2,
    ),
    "packed_documents": Bug(
        "Packed documents attend to each other, except under FlashAttention",
        "https://github.com/huggingface/transformers/pull/39194",
        *("transformers", "4.53.0", "4.53.3"),
        beside="accelerate==1.10.1",
        fault="packed documents leak",
    ),
    "tokens_per_rank": Bug(
        "`Trainer` averages the means of the ranks by default",
        "https://github.com/huggingface/transformers/pull/39395",
        *("transformers", "4.53.3", "4.54.1"),
        beside="accelerate==1.10.1",
        fault="mean of means",
        ranks=2,
    ),
    "jetmoe_labels": Bug(
        "JetMoE learns the token after the next",
        "https://github.com/huggingface/transformers/pull/37830",
        *("transformers", "4.53.3", "4.54.1"),
        beside="accelerate==1.10.1",
        fault="labels shifted twice",
    ),
    "short_last_step": Bug(
        "`Trainer` divides an epoch's short last step as if it were full",
        "https://github.com/huggingface/transformers/pull/39659",
        *("transformers", "4.54.1", "4.55.0"),
        beside="accelerate==1.10.1",
        fault="scaled loss",
    ),
    "image_to_text": Bug(
        "`VisionEncoderDecoderModel` shifts the labels again in its loss",
        "https://github.com/huggingface/transformers/pull/40863",
        *("transformers", "4.57.6", "5.0.0"),
        beside="accelerate==1.12.0 peft==0.18.1",
        fault="labels shifted twice",
    ),
    "lora_checkpointing": Bug(
        "peft's LoRA gets no gradients under `Trainer`'s activation checkpointing",
        "https://github.com/huggingface/transformers/issues/26221",
        *("transformers", "4.57.6", "5.0.0"),
        beside="accelerate==1.12.0 peft==0.18.1",
        fault="gradients missing",
    ),
    "git_captions": Bug(
        "GIT learns the token after the next",
        "https://github.com/huggingface/transformers/pull/47395",
        *("transformers", "5.14.1", "5.15.0"),
        beside="",
        fault="labels shifted twice",
    ),
    "sft_stop_token": Bug(
        "`SFTTrainer` masks the stop token if it is also the padding",
        "https://github.com/huggingface/trl/pull/3200",
        *("trl", "0.16.0", "0.16.1"),
        beside="transformers==4.51.3 accelerate==1.6.0 datasets==3.6.0 rich==14.0.0",
        fault="stop token never learned",
    ),
    "sft_start_token": Bug(
        "`SFTTrainer` adds a start token to the chat template's",
        "https://github.com/huggingface/trl/pull/3328",
        *("trl", "0.16.1", "0.17.0"),
        beside="transformers==4.51.3 accelerate==1.6.0 datasets==3.6.0 rich==14.0.0",
        fault="two start tokens",
    ),
    "sft_router_loss": Bug(
        "`SFTTrainer` adds the router's loss, which the model has added already",
        "https://github.com/huggingface/trl/issues/4070",
        *("trl", "0.23.0", "0.23.1"),
        beside="transformers==4.56.2 accelerate==1.10.1 datasets==3.6.0",
        fault="router loss scaled",
    ),
    "shuffled_shards": Bug(
        "Each rank takes its share of its own shuffle, so the shares overlap",
        "https://github.com/huggingface/accelerate/pull/2694",
        *("accelerate", "0.29.3", "0.30.0"),
        beside="huggingface-hub==0.36.0",
        fault="same rows on every rank",
        ranks=2,
    ),
    "zero0_bfloat16": Bug(
        "In bfloat16 without ZeRO, the gradients are never cleared, and are divided by 65,536",
        "https://github.com/deepspeedai/DeepSpeed/pull/7839",
        *("deepspeed", "0.18.5", "0.18.6"),
        beside="transformers==4.57.6",
        fault="gradients not cleared",
        ranks=2,
    ),
    "zero1_float32_sums": Bug(
        "ZeRO 1 with float32 sums leaves the last micro-batch out of the all-reduce",
        "https://github.com/deepspeedai/DeepSpeed/pull/7985",
        *("deepspeed", "0.18.9", "0.19.0"),
        beside="transformers==4.57.6",
        fault="gradients not synchronised",
        ranks=2,
    ),
    "zero2_divided_twice": Bug(
        "The gradient is divided by the accumulation steps at the loss, and again at the logits",
        "https://github.com/deepspeedai/DeepSpeed/pull/8245",
        *("deepspeed", "0.19.5", "0.19.6"),
        beside="transformers==4.57.6",
        fault="scaled by the accumulation steps",
        ranks=2,
    ),
}


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--only", choices=BUGS, metavar="NAME", help="check this one, and write no results")
    arguments.add_argument("--folder", type=Path, default=Path("outputs/real_bugs"), help="environments here are kept")
    options = arguments.parse_args()
    rows, wrong = [], []
    for name in [options.only] if options.only else BUGS:
        bug = BUGS[name]
        faulty, mended = (checked(name, release, options.folder.resolve()) for release in (bug.faulty, bug.mended))
        if not bug.is_found(faulty) or mended.verdict != "pass":
            wrong.append(name)
        verdicts = [f"{bug.faulty}: {told(faulty)}", f"{bug.mended}: {told(mended)}"]
        rows.append([f"`{name}`", f"{bug.wrong} ({bug.citation()})", bug.library, *verdicts])
    text = table(["Script", "Bug", "Library", "Faulty release", "Fixed release"], rows)
    text += f"\n\nWrong: {', '.join(f'`{name}`' for name in wrong) or 'none'}."
    print(text)
    if not options.only:
        fill("check.md", "real bugs", text)
    return int(bool(wrong))


def checked(name: str, release: str, folder: Path) -> Result:
    bug = BUGS[name]
    python = environment(bug.pins(release), folder)
    _, *launcher = Script("", "torchrun" if bug.ranks > 1 else "python", bug.ranks).launch()
    run_folder = folder / "runs" / f"{name}-{release}"
    run_folder.mkdir(parents=True, exist_ok=True)
    # With this checkout on PYTHONPATH, the script's Python would find parallelx.
    result = check([str(python), *launcher, str(SCRIPTS / f"{name}.py")], run_folder, cold=True, path="")
    print(f"{result.verdict:11} {name} {release} {result.reason or ''}", flush=True)
    return result


def diagnoses(result: Result) -> list[str]:
    return [each["fault"] for each in result.output.get("diagnoses", [])]


def told(result: Result) -> str:
    return ", ".join([f"`{result.verdict}`", *diagnoses(result)])


def environment(pins: list[str], folder: Path) -> Path:
    """The Python of an environment with these pins and the shared packages."""
    _install(folder / "shared", SHARED)
    return _install(folder / "_".join(pins).replace("==", "-"), [*SHARED, *pins], sees=folder / "shared")


def _install(home: Path, pins: list[str], sees: Path | None = None) -> Path:
    python, installed, wanted = home / "bin/python", home / "pins.txt", "\n".join(pins)
    if installed.exists() and installed.read_text() == wanted:
        return python
    print(f"Installing {home.name}", flush=True)
    venv.create(home, clear=True, symlinks=True, with_pip=sees is None)
    if sees:
        (_packages(home) / "shared.pth").write_text(f"{_packages(sees)}\n")
    # On PYTHONPATH, a package would count as installed.
    variables = os.environ | {"PYTHONPATH": "", "DS_ACCELERATOR": "cpu"}
    subprocess.run([python, "-m", "pip", "install", "--quiet", *pins], env=variables, check=True)
    installed.write_text(wanted)
    return python


def _packages(home: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))


if __name__ == "__main__":
    sys.exit(main())
