"""Training scripts for `parallelx check`: those in training_scripts/ as they are, and each with one fault put in."""

import importlib.util
import os
import shutil
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from parallelx.result import Result
from tests.warm import ROOT, start_python

SCRIPTS = Path(__file__).parent / "training_scripts"


@dataclass(frozen=True)
class Script:
    """`line` is the script's name and arguments. `edit` is a text in it and what takes its place."""

    line: str
    launcher: str = "torchrun"
    ranks: int = 2
    edit: tuple[str, str] | None = None
    # The diagnosis that a faulty one must get, or else the words that its reason must have.
    fault: str | None = None
    flags: tuple[str, ...] = ()
    # What a correct one must get.
    verdict: str = "pass"
    # A module that it imports, and that the tests' environment may lack.
    needs: str | None = None

    @property
    def can_run(self) -> bool:
        return self.needs is None or importlib.util.find_spec(self.needs) is not None

    def command(self, folder: Path, dtype: str = "float32") -> list[str]:
        """Writes the script into `folder`, in which the command is to run."""
        name, *arguments = self.line.split()
        folder.mkdir(parents=True, exist_ok=True)
        for shared in ("common.py", "plain.py"):
            shutil.copy(SCRIPTS / shared, folder)
        text = (SCRIPTS / name).read_text()
        if self.edit:
            assert text.count(self.edit[0]) == 1, f"{name} must have {self.edit[0]!r} once"
            text = text.replace(*self.edit)
        (folder / name).write_text(text)
        return [*self.launch(), name, f"--dtype={dtype}", *arguments]

    def check(self, folder: Path, dtype: str = "float32", *flags: str, cold: bool = False) -> Result:
        return check(self.command(folder, dtype), folder, *self.flags, *flags, cold=cold)

    def is_right(self, result: Result) -> bool:
        """Whether it passed, or if it is faulty, failed with that diagnosis alone."""
        if not self.fault:
            return result.verdict == self.verdict
        named = [each["fault"] for each in result.output.get("diagnoses", [])]
        return result.verdict == "fail" and (named == [self.fault] if named else self.fault in str(result.reason))

    def launch(self) -> list[str]:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        modules = {
            "torchrun": f"torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={self.ranks}",
            # Its --cpu starts only one process. The script asks for the CPU by itself.
            "accelerate": f"accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port={port}",
            "deepspeed": f"deepspeed.launcher.runner --num_accelerators=2 --master_port={port} --no_ssh_check",
        }
        return [sys.executable] + (["-m", *modules[self.launcher].split()] if self.launcher != "python" else [])


def check(command: list[str], folder: Path, *flags: str, cold: bool = False, path: str = str(ROOT)) -> Result:
    """Unless `cold`, every Python of the check and of the command is a fork of a warm one."""
    arguments = ["-m", "parallelx", "check", "--out=checked", "--wandb=disabled", *flags, "--", *command]
    variables = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    process = start_python(arguments, folder, os.environ | variables, cold=cold)
    screen, _ = process.communicate()
    assert (folder / "checked/result.json").exists(), screen
    result = Result.load(folder / "checked")
    assert process.returncode == (result.verdict != "pass"), screen
    return result


CORRECT = {
    "one process": Script("single.py", "python"),
    "DDP": Script("ddp.py"),
    "all-reduce by hand": Script("all_reduce.py"),
    "FSDP 1": Script("fsdp1.py"),
    "FSDP 1, original parameters": Script("fsdp1.py views"),
    "FSDP2": Script("fsdp2.py"),
    "DTensor": Script("tensor_parallel.py"),
    "DTensor and FSDP2": Script("tensor_parallel.py", ranks=4),
    "transformers' FSDP": Script("transformers_split.py fsdp"),
    "transformers' tensor parallelism": Script("transformers_split.py tp"),
    **{f"ZeRO {stage}": Script(f"zero.py {stage}", "deepspeed") for stage in range(4)},
    **{f"parallelize {layout}": Script(f"parallelized.py {layout}") for layout in ("fsdp2", "tp2", "pp2")},
    "Trainer": Script("trainer.py"),
    "Trainer with LoRA": Script("trainer.py lora"),
    "Trainer, a classifier": Script("trainer_classifier.py", "python"),
    "accelerate": Script("accelerate_loop.py", "accelerate"),
    "SFTTrainer": Script("sft.py"),
    "distillation": Script("distillation.py"),
}


def _faulty(correct: str, fault: str, old: str, new: str) -> Script:
    script = CORRECT[correct]
    return Script(script.line, script.launcher, script.ranks, (old, new), fault)


_SHARE = "ranks * targets(batch) / total"
_CLIP = "    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n"
_SUM = "    for parameter in model.parameters():\n        dist.all_reduce(parameter.grad.mul_(share))\n"
_SPLIT = 'parallelize_module(model, mesh["tensor"], plan)\nif data.size() > 1:\n    fully_shard(model, mesh=data)\n'
_ADAMW = "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)\n"
FAULTY = {
    "the usual FSDP2 loop": _faulty("FSDP2", "mean of means", f"* {_SHARE}", "/ 2"),
    "the usual accelerate loop": _faulty(
        "accelerate", "mean of means", " * accelerator.num_processes * accumulation * targets(batch) / total", ""
    ),
    "Trainer counts tokens on each rank": _faulty(
        "Trainer", "mean of means", "use_cpu=True", "use_cpu=True, average_tokens_across_devices=False"
    ),
    "DDP's .module is called": _faulty("DDP", "gradients not synchronised", "model(**batch)", "model.module(**batch)"),
    "no_sync on the last micro-batch": _faulty("DDP", "gradients not synchronised", "batches[-1]", "batches[0]"),
    "no zero_grad": _faulty("FSDP2", "gradients not cleared", "    optimizer.zero_grad()\n", ""),
    "no zero_grad under an outside loss": _faulty("distillation", "gradients not cleared", "optimizer.zero_grad()", ""),
    "DDP's average is forgotten": _faulty("DDP", "scaled by the number of ranks", _SHARE, "targets(batch) / total"),
    "gradients are summed": _faulty(
        "all-reduce by hand", "scaled by the number of ranks", "(share)", "(share * ranks)"
    ),
    "divided for DeepSpeed too": _faulty("ZeRO 2", "scaled by the accumulation steps", "* accumulation *", "*"),
    "zero_grad before each backward": _faulty(
        "accelerate", "micro-batches lost", "accelerator.backward", "optimizer.zero_grad(); accelerator.backward"
    ),
    "backward after the loop": _faulty(
        "one process", "micro-batches lost", "        loss.backward", "    loss.backward"
    ),
    "torch's clipping under FSDP 1": _faulty(
        "FSDP 1", "clipping by one rank's norm", "    model.clip_grad_norm_(1.0)\n", _CLIP
    ),
    "clipping before the all-reduce": _faulty(
        "all-reduce by hand", "clipping by one rank's norm", _SUM + _CLIP, _CLIP + _SUM
    ),
    "clipping at each micro-batch": _faulty(
        "accelerate", "clipping during accumulation", "if accelerator.sync_gradients", "if True"
    ),
    "no DistributedSampler": _faulty("DDP", "same rows on every rank", "loader(rank, ranks, ", "loader("),
    "a seed for each rank": _faulty("all-reduce by hand", "different first weights", "seed=0", "seed=rank"),
    "the scheduler steps on rank 0": _faulty(
        "DDP", "different optimizer settings", "    scheduler.step()", "    if rank == 0:\n        scheduler.step()"
    ),
    "tensor ranks get their own rows": _faulty(
        "DTensor",
        "tensor ranks with different rows",
        "in loader(data.get_local_rank(), data.size()):\n",
        "in loader(dist.get_rank(), 2):\n    batch = {name: each[:, :4] for name, each in batch.items()}\n",
    ),
    "rotary frequencies after to_empty": _faulty(
        "FSDP2", "lost buffers", " = pretrained.model.rotary_emb", ".inv_freq.zero_()"
    ),
    "tied weights after to_empty": _faulty(
        "FSDP2",
        "untied weights",
        "small_model().train()",
        "small_model(tie_word_embeddings=True).to_empty(device='cpu')",
    ),
    "the optimizer is made too early": _faulty("DTensor", "stale parameters", _SPLIT + _ADAMW, _ADAMW + _SPLIT),
    "a wrong kernel": _faulty(
        "DDP",
        "changed forward",
        "optimizer = torch",
        "type(model.module.model.layers[0].mlp.act_fn).forward = lambda _, x: x.relu()\noptimizer = torch",
    ),
}
# The training faults of benchmarks/engine_faults/ in the engines that can be watched, and the dtype that each needs.
IN_ENGINES = {
    "Trainer's accumulation": (
        _faulty(
            "Trainer, a classifier", "scaled by the accumulation steps", "trainer.model_accepts_loss_kwargs = False", ""
        ),
        "float32",
    ),
    "transformers' FSDP with tied embeddings": (_faulty("transformers' FSDP", "outputs", "=128", "=127"), "float32"),
    **{
        f"ZeRO {stage} under float16 autocast": (
            Script(f"zero.py {stage}", "deepspeed", fault="clipping scaled gradients"),
            "float16",
        )
        for stage in (1, 2, 3)
    },
}
