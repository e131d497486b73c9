"""What is known of a task before its class is imported, which takes torch. `tasks.base.Task` has the rest."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskTraits:
    """The defaults are those of a user's own task."""

    # It writes model/ without `task.save`.
    always_saves: bool = False
    # It has one step that can be repeated, to time or profile it.
    is_timed: bool = True
    can_resume: bool = True
    # It reads each batch when it needs it: it can count epochs and evaluate, and its rows' lengths vary.
    streams_data: bool = False
    # It saves to checkpoints/ as it trains, and the same command resumes from there.
    keeps_checkpoints: bool = False
    # It steps with the `optimizer` group, and not with the AdamW that all backends share.
    configures_optimizer: bool = False
    # It generates token by token, so its keys and values grow unless its cache is static.
    decodes: bool = False


BUILT_IN_TASKS = {
    "auto": TaskTraits(can_resume=False),
    "forward": TaskTraits(can_resume=False),
    "generate": TaskTraits(can_resume=False, decodes=True),
    "hybrid": TaskTraits(can_resume=False, decodes=True),
    "train": TaskTraits(),
    "checkpoint": TaskTraits(always_saves=True, is_timed=False, can_resume=False),
    "finetune": TaskTraits(
        always_saves=True, is_timed=False, streams_data=True, keeps_checkpoints=True, configures_optimizer=True
    ),
}
# The keys under `task` that only finetune reads.
FINETUNE_KEYS = {
    *("epochs", "warmup_steps", "warmup_ratio", "lr_schedule"),
    *("eval_every", "samples", "save_every", "keep", "verify_every"),
}


def traits_of(task_name: object) -> TaskTraits:
    return BUILT_IN_TASKS.get(str(task_name), TaskTraits())
