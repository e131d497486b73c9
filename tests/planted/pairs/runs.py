"""Pairs of runs, each recorded by `check --keep-record`."""

import json
import os
import shutil

from tests.planted.pairs import Pair
from tests.planted.scripts import Script, check
from tests.warm import ROOT, start_python

_ALL = ["model", "optimizer", "scheduler", "data", "random"]


def keep(folder, name, command, *flags):
    """Check the command in `folder`, and leave the result and the record under `name`."""
    result = check(command, folder, "--keep-record", *flags)
    assert (folder / "checked/record").exists(), (result.reason, result.notes, result.traceback)
    shutil.move(folder / "checked", folder / name)
    return result


def settable(folder, ranks=1, **settings):
    script = Script("settable.py", "python" if ranks == 1 else "torchrun", ranks)
    return [*script.command(folder)[:-1], json.dumps(settings)]


def run(folder, command):
    process = start_python(command[1:], folder, os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"})
    screen, _ = process.communicate()
    assert process.returncode == 0, screen


def runs(both=None, **changes):
    def make(folder):
        keep(folder, "a", settable(folder, **both or {}))
        keep(folder, "b", settable(folder, **(both or {}) | changes))
        return ["a", "b"]

    return make


def resumed(*lost, both=None, flags=("--skip=4",), **saving):
    """An unbroken run, and one that resumes after step 4 without what is `lost`."""

    def make(folder):
        run(folder, settable(folder, save=4, **both or {}, **saving))
        keep(folder, "a", settable(folder, **both or {}), *flags)
        keep(folder, "b", settable(folder, resume=[each for each in _ALL if each not in lost], **both or {}))
        return ["a", "b"]

    return make


def scripts(one, other, dtype="float32"):
    def make(folder):
        keep(folder, "a", one.command(folder, dtype))
        keep(folder, "b", other.command(folder, dtype))
        return ["a", "b"]

    return make


def trainer_resumed(arguments=""):
    def make(folder):
        def command(*edit):
            return Script("trainer.py", "python", edit=("rows()).train()", edit[0])).command(folder)

        run(folder, command("rows(24)).train()"))
        keep(folder, "a", command("rows(24)).train()"), "--skip=4")
        resumes = (
            f"rows(24))\n{arguments}\nTrainer(model, arguments, collate, rows(24)).train('checkpoints/checkpoint-4')"
        )
        keep(folder, "b", command(resumes))
        return ["a", "b"]

    return make


def _trl(variant, ranks, rows, accumulation):
    old = '"per_device_train_batch_size": 4,\n    "gradient_accumulation_steps": 2,'
    new = f'"per_device_train_batch_size": {rows}, "gradient_accumulation_steps": {accumulation},'
    return Script(f"trl_trainers.py {variant}", "python" if ranks == 1 else "torchrun", ranks, (old, new))


_TARGETS, _NARROW, _SPLIT = "weights of the targets", {"dtype": "bfloat16"}, {"ranks": 2, "accumulation": 2}
_BY_SPLIT, _PREFERENCE = "depends on how the batch is split", {"loss": "preference"}
_WITHOUT_DROPOUT = {"model": {"attention_dropout": 0.0}}

DIFFERENT = {
    "a setting of the model": Pair(runs(model={"rms_norm_eps": 1e-5}), "settings", "rms_norm_eps"),
    "dropout": Pair(runs(model={"attention_dropout": 0.2}), "settings", "dropout"),
    "dropout in a function": Pair(runs(own_dropout=0.1), "settings", "dropout in functions"),
    "batch norm under two splits": Pair(runs({"batch_norm": True}, accumulation=2), "settings", "model.norm", "split"),
    "other rows": Pair(runs(first_row=100), "rows", "step 1", "drawn different rows"),
    "rows that are cut": Pair(runs(longest=20), "rows", "step 1", "more at its end in A"),
    "masked prompts": Pair(runs(prompt=3), "labels", "a row", "token 2 is a target only in A"),
    "another seed": Pair(runs(seed=1), "first weights", "embed_tokens"),
    "a mean of means": Pair(runs(loss="mean of means", **_SPLIT), _TARGETS, "a row", _BY_SPLIT),
    "a mean of means in bfloat16": Pair(runs(_NARROW, loss="mean of means", accumulation=2), _TARGETS, "", _BY_SPLIT),
    "label smoothing": Pair(runs({"loss": "own"}, smoothing=0.1), _TARGETS, "a row", "label smoothing"),
    "a preference loss that depends on the split": Pair(
        runs({"loss": "preference by the micro-batch's length"}, **_SPLIT), _TARGETS, "a row", _BY_SPLIT
    ),
    "a frozen layer": Pair(runs(frozen="model.layers.0.mlp"), "gradients", "layers.0.mlp", "trains only in A"),
    "a NaN in A": Pair(runs({"nan_in": 1}, nan_in=None), "gradients", "lm_head", "step 2, it is NaN .* only in A"),
    "a NaN in B": Pair(runs(nan_in=0), "gradients", "lm_head", "step 1, it is NaN .* only in B"),
    "clipping": Pair(runs(clip=0.5), "clipping", "threshold", "0.5"),
    "no clipping": Pair(runs(clip=None), "clipping", "threshold", "B does not"),
    "a warm-up": Pair(runs(warmup=3), "learning rates", "", "in step 1, lr is 0.0005 in A"),
    "weight decay": Pair(runs(options={"weight_decay": 0.1}), "optimizer settings", "", "weight_decay"),
    "Adam for AdamW": Pair(runs({"options": {"weight_decay": 0.1}}, optimizer="Adam"), "updates", "", "B Adam"),
    "an optimizer's own setting": Pair(
        runs({"optimizer": "Normalised"}, options={"sign": -1.0}), "optimizer settings", "", "sign"
    ),
    "a resume that restarts the data": Pair(resumed("data"), "rows", "step 5", "restarted its data"),
    "a resume that drops the optimizer": Pair(resumed("optimizer"), "optimizer state", "", "B starts without"),
    "a resume that restarts the schedule": Pair(resumed("scheduler"), "learning rates", "", "in step 6"),
    "a resume that loads no weights": Pair(resumed("model"), "first weights", "embed_tokens"),
    "a resume from 16-bit weights": Pair(resumed(saved_dtype="bfloat16"), "first weights", "", "rounded to bfloat16"),
    "Trainer with ignore_data_skip": Pair(
        trainer_resumed("arguments.ignore_data_skip = True"), "rows", "step 5", "restarted its data"
    ),
}
EQUAL = {
    "accumulation": Pair(runs(accumulation=4)),
    "DDP with accumulation": Pair(runs(**_SPLIT)),
    "FSDP2 in bfloat16": Pair(runs(_NARROW, engine="fsdp", **_SPLIT)),
    "float32 and bfloat16": Pair(runs(**_NARROW)),
    "packed and padded": Pair(runs(packed=True)),
    "right padding without a mask": Pair(runs({"loss": "own"}, masks=False)),
    "rows without targets": Pair(runs({"loss": "own", "prompt": 16}, accumulation=2)),
    "a wrapper's names": Pair(runs(wrapped=True)),
    "the model's loss and the script's": Pair(runs(loss="own", accumulation=2)),
    "divided after the backward": Pair(runs(loss="summed late", accumulation=2)),
    "a fused optimizer": Pair(runs(options={"fused": True})),
    "a preference loss": Pair(runs(_PREFERENCE, **_SPLIT)),
    "a preference loss in bfloat16": Pair(runs(_PREFERENCE | _NARROW, **_SPLIT)),
    "TRL's DPO": Pair(scripts(_trl("dpo", 1, 8, 1), _trl("dpo", 2, 2, 2))),
    "TRL's DPO in bfloat16": Pair(scripts(_trl("dpo", 1, 8, 1), _trl("dpo", 2, 2, 2), "bfloat16")),
    "a NaN in both": Pair(runs({"nan_in": 1}), verdict="partial", cause="step 2 both runs' gradients are NaN"),
    "a resume": Pair(resumed()),
    "a resume among the watched steps": Pair(resumed(both=_WITHOUT_DROPOUT, flags=["--steps=6"])),
    "a resume without the random state": Pair(resumed("random"), verdict="partial", cause="random state"),
    "Trainer's resume": Pair(trainer_resumed()),
}
