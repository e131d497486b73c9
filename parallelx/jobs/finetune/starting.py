"""The phase that finds where a fine-tuning run starts: at a checkpoint that is whole and its own, or at step 1."""

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any

from parallelx.checkpoint.files import TRAINING
from parallelx.checkpoint.reader import refuse_damaged
from parallelx.config.schema import Config
from parallelx.errors import UserError
from parallelx.jobs.finetune.folder import Checkpoints, read_journal
from parallelx.jobs.finetune.journal import Journal, Start
from parallelx.jobs.handoff import Trial
from parallelx.jobs.job import Job
from parallelx.tasks.identity import RunIdentity
from parallelx.tasks.input_fingerprints import CLASSES, TEMPLATE, WEIGHTS, fingerprints
from parallelx.utils import progress
from parallelx.utils.code import is_our_module
from parallelx.utils.environment import describe_environment

_BESIDE_THE_LOGIC: dict[str, Any] = {
    "wandb": True,
    "timeout": True,
    "task": {"steps", "epochs", "resume", "keep", "save_every", "eval_every", "samples", "verify_every"},
}


def find_start(trial: Trial, config: Config) -> Start:
    """Raises UserError if the run cannot continue as it began. It writes nothing. `config` is as the user gave it."""
    job: Job = trial.job.open()
    identity = RunIdentity.of(config, fingerprints(job.config))
    if checkpoints := Checkpoints(job.folder).newest_first():
        start = _newest_whole(checkpoints)
        _refuse_changes(identity.changed_inputs(start.journal.identity), job.folder)
    elif config.task.resume:
        start = _chosen_start(job, config, identity)
    else:
        start = Start(Journal({}, 0))
    start.journal.settings, start.journal.inputs = identity.settings, identity.inputs
    start.logic = _logic_of(job) if job.config.verify else None
    has_new_adapter = job.config.has_adapter and not job.model.adapter_folder
    start.scores_in_advance = job.config.loss.is_dpo and not has_new_adapter
    return start


def _logic_of(job: Job) -> str | None:
    """A digest of the job's settings, the installed libraries and the kind of device.

    None if the user's own code runs on the ranks, since nothing shows that it still does what it did.
    """
    config, environment = job.config, describe_environment(job.device_type)
    targets = [each.target for each in (config.task, config.backend, config.loss) if each.target]
    if config.patch or not all(map(is_our_module, targets)):
        return None
    facts = [
        config.model_dump(mode="json", exclude=_BESIDE_THE_LOGIC),
        sorted({f"{each.name} {each.version}" for each in metadata.distributions()}),
        [environment["commit"], environment["devices"][:1]],
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _newest_whole(checkpoints: list[Path]) -> Start:
    damaged: dict[Path, str] = {}
    for checkpoint in checkpoints:
        progress.report(f"reading {checkpoint.name}")
        try:
            journal = read_journal(checkpoint)
            refuse_damaged(checkpoint)
        except UserError as error:
            damaged[checkpoint] = str(error)
            continue
        journal.note(*(f"{path.name} was skipped. {why}" for path, why in damaged.items()))
        return Start(journal, checkpoint, damaged=list(damaged))
    raise UserError(f"The run has no intact checkpoint to resume from. {damaged[checkpoints[0]]}")


def _chosen_start(job: Job, config: Config, identity: RunIdentity) -> Start:
    """The start at `task.resume`, which may be a checkpoint or a run's folder.

    The user may change keys here, and with them what they name. Other contents under the same keys are no such choice.
    """
    given = Path(str(config.task.resume)).expanduser().absolute()
    checkpoints = Checkpoints(given).newest_first()
    if not given.exists():
        raise UserError(
            f"task.resume={config.task.resume} does not exist. A relative path starts at the working folder."
        )
    if given.name.startswith("suspect-step-"):
        raise UserError(
            f"A verification failed after {given} was saved, so its weights may be wrong. Name the run's folder to "
            "start from its last good checkpoint or, to trust this one, give it its old name."
        )
    if not checkpoints and not (given / TRAINING).exists():
        raise UserError(
            f"task.resume={config.task.resume} holds no training state. Name a run's folder or one of its "
            "checkpoints/step-N, or start a new run from a saved model with model=FOLDER."
        )
    found = _newest_whole(checkpoints or [given])
    journal, saved = found.journal, found.journal.identity
    keys = [key for key in identity.changed_settings(saved) if key != "task.resume"]
    changed = identity.changed_inputs(saved)
    if CLASSES in changed:
        raise UserError(
            f"The head in {found.checkpoint} was trained for other classes, or for another order of them. List those "
            "as data.labels, or start a new run from the saved model with model=FOLDER."
        )
    if config.loss.is_dpo and saved.settings.get("loss.name") != config.loss.name:
        raise UserError(
            f"{found.checkpoint} was not trained with DPO, whose reference would be the model from before that run. "
            "Start a new run from its saved model, with model=FOLDER."
        )
    before, now = (str(each.settings.get("optimizer._target_")).rpartition(".")[2] for each in (saved, identity))
    if "optimizer._target_" in keys and before != now:
        raise UserError(
            f"{found.checkpoint} holds the optimizer state of {before}, which {now} cannot use. Set the optimizer "
            "back, or start a new run from the saved model with model=FOLDER."
        )
    if "data.add_tokens" in keys:
        raise UserError(
            f"The embeddings in {found.checkpoint} are for other added tokens, or for another order of them. Give "
            "data.add_tokens as it was, or start a new run from the saved model with model=FOLDER."
        )
    if (WEIGHTS in changed or "model.quantization" in keys) and job.config.has_adapter:
        raise UserError(
            f"The base model's weights are not those that {found.checkpoint} was trained on, and an adapter's "
            "checkpoint holds only a part of them. Put them back, or start from the saved adapter with adapter.path."
        )
    if not any(key.startswith("model.") or key == "adapter.path" for key in keys):
        chosen = {TEMPLATE: "data.chat_template" in keys, WEIGHTS: "seed" in keys and not job.model.pretrained}
        _refuse_changes([name for name in changed if not chosen.get(name)], given)
    changes = f", with other settings: {identity.describe(keys, saved)}" if keys else ""
    journal.note(f"task.resume loaded {found.checkpoint}{changes}.")
    journal.best_from = journal.step + 1
    return Start(journal, found.checkpoint, is_chosen=True)


def _refuse_changes(changed: list[str], run: Path) -> None:
    if changed:
        raise UserError(
            f"Since the run in {run} began, there was a change to {' and '.join(changed)}, so it would not reach "
            "the same losses. Undo that, or start a new run in another hydra.run.dir."
        )
