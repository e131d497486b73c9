"""`parallelx check` on a pretrained model, and what checking costs in time and in a rank's memory."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from grid import table, write_parts

from tests.planted.scripts import CORRECT, Script, check

MODEL, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
PRETRAINED = f"""
import sys
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling
from transformers import Trainer, TrainingArguments

texts = [f"{{a}} times {{b}} is {{a * b}}." + " That is easy to check." * (a % 3) for a in range(14) for b in range(9)]
data = Dataset.from_dict({{"text": texts}})
options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True, report_to="none")
options["bf16"] = sys.argv[2] == "bfloat16"
model = AutoModelForCausalLM.from_pretrained("{MODEL}", dtype="float32")
tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
if sys.argv[1] == "Trainer":
    rows = data.map(lambda row: tokenizer(row["text"]), remove_columns="text")
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    Trainer(model, TrainingArguments("saved", **options), collator, rows).train()
else:
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    arguments, lora = SFTConfig("saved", packing=True, max_length=48, **options), LoraConfig(task_type="CAUSAL_LM")
    SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora).train()
"""
# Appended to common.py: the script ends after three steps, and leaves its peak memory as a check does.
THREE_STEPS = """
import os, pathlib, re
from torch.optim.optimizer import register_optimizer_step_post_hook

def _end_after_three(*_, steps=[]):
    steps.append(None)
    if len(steps) == 3:
        peak = re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
        pathlib.Path(f"peak-{os.environ['RANK']}.json").write_text(str(1024 * int(peak)))
        dist.barrier()
        os._exit(0)

register_optimizer_step_post_hook(_end_after_three)
torch.save = lambda *_: None
"""
WIDTH, LAYERS, VOCABULARY = 1024, 4, 8192
LARGER = f"""
_small_model = small_model
def small_model(**settings):
    sizes = dict(hidden_size={WIDTH}, intermediate_size={4 * WIDTH}, num_hidden_layers={LAYERS})
    return _small_model(vocab_size={VOCABULARY}, **sizes, **settings)
"""
# Four projections for attention, two of them half as wide, and three in the MLP.
BLOCK_BYTES = 4 * (3 * WIDTH**2 + 3 * 4 * WIDTH**2)


def pretrained(folder: Path) -> str:
    (folder / "train.py").write_text(PRETRAINED)
    rows = []
    for trainer in ("Trainer", "SFTTrainer with LoRA and packing"):
        for dtype in ("float32", "bfloat16"):
            result = check([*Script("").launch(), "train.py", trainer, dtype], folder)
            found = next((each for each in result.checks if each.name == "gradients"), None)
            errors = f"{found.error:.1e} (tolerance {found.limit:.1e})" if found else "-"
            rows.append([trainer, dtype, f"`{result.verdict}`", errors])
            print(rows[-1], result.reason or "", flush=True)
    return table(["Script", "dtype", "Verdict", "Error of the gradient nearest its tolerance"], rows)


def added_time(folder: Path) -> str:
    rows = []
    for name in ("DDP", "FSDP2", "Trainer"):
        runs = [_both(CORRECT[name], folder, "") for _ in range(ROUNDS)]
        own, checked = (statistics.median(run[side][0] for run in runs) for side in range(2))
        rows.append([name, f"{own:.1f}", f"{checked:.1f}", f"{checked - own:.1f}"])
        print(rows[-1], flush=True)
    return table(["Script", "Alone, s", "Checked, s", "Added, s"], rows)


def added_memory(folder: Path) -> str:
    # Otherwise the peak depends on what the allocator happens to keep, by more than a block.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**17)
    rows = []
    for name in ("FSDP 1", "DDP", "FSDP2", "DTensor", "Trainer"):
        (_, own), (_, checked) = _both(CORRECT[name], folder, LARGER)
        sizes = (f"{each / 2**20:.0f}" for each in (own, checked, checked - own))
        rows.append([name, *sizes, f"{(checked - own) / BLOCK_BYTES:.2f}"])
        print(rows[-1], flush=True)
    return table(["Script", "Alone, MiB", "Watched, MiB", "Added", "In blocks"], rows)


def _both(script: Script, folder: Path, addition: str) -> list[tuple[float, int]]:
    """The seconds and the largest peak of the script alone, and under the check. Neither saves."""
    measured = []
    for is_checked in (False, True):
        command = script.command(folder)
        name = folder / script.line.split()[0]
        name.write_text(name.read_text().replace("save_steps=1,", ""))
        start = time.monotonic()
        with (folder / "common.py").open("a") as common:
            common.write(addition + ("" if is_checked else THREE_STEPS))
        if is_checked:
            result = check(command, folder, cold=True).raise_unless_passed()
            peak = max(rank.peak_memory_bytes for rank in result.ranks)
        else:
            subprocess.run(command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True)
            peak = max(json.loads((folder / f"peak-{rank}.json").read_text()) for rank in range(2))
        measured.append((time.monotonic() - start, peak))
    return measured


if __name__ == "__main__":
    sys.exit(write_parts(__doc__, "check.md", {"pretrained": pretrained, "time": added_time, "memory": added_memory}))
