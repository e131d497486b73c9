"""The verdict on all that a command's ranks recorded."""

import traceback
from collections.abc import Iterator

from parallelx.check.folder import RecordFolder
from parallelx.check.record import RecordedStep
from parallelx.check.replay import ranks
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.model import ModelJudge
from parallelx.check.replay.updates import check_clipping, check_updates
from parallelx.errors import Unsupported, UserError, cause_of
from parallelx.jobs.reporting.text import count
from parallelx.result import Result
from parallelx.utils import gpu
from parallelx.utils.environment import describe_environment
from parallelx.utils.vector_math import settle_kernels
from parallelx.verdict.reference.reference import dtype_name


def judge(folder: RecordFolder, steps: int) -> Result:
    """Replay the first `steps` recorded steps. A failed check gives `fail`, even if the replay cannot go on."""
    settle_kernels()
    statuses = folder.statuses()
    result, findings = Result("pass"), ScriptFindings()
    recorded = [RecordedStep.load(folder, number, len(statuses)) for number in range(1, steps + 1)]
    try:
        if uuid := recorded[0].first.gpu_uuid:
            # The command may have kept off the first GPU, which may be someone else's.
            gpu.switch_to(uuid)
        _describe(recorded, result, findings)
        _replay(recorded, folder, findings)
    except Unsupported as error:
        findings.undecided = error
    except UserError as error:
        result.end_with(error)
    except Exception as error:
        result.verdict, result.reason = "error", f"The replay failed ({cause_of(error)})."
        result.traceback = traceback.format_exc()
    if steps < folder.settings.steps:
        reasons = [each.end.reason for each in statuses.values() if each.end and each.end.reason]
        if stopped := folder.read("stopped"):
            reasons.append(stopped)
        why = f"was stopped because {reasons[0]}" if reasons else "ended"
        findings.note(f"Only {count(steps, 'step')} could be watched: the script {why}.")
    if steps == 1:
        findings.note("One step cannot show gradients that are not cleared, or an update that the next forward misses.")
    findings.conclude(result)
    return result


def _replay(steps: list[RecordedStep], folder: RecordFolder, findings: ScriptFindings) -> None:
    for step in steps:
        ranks.check_same_models(step)
    judges = {}
    for index in dict.fromkeys(index for step in steps for index in step.first.models):
        own = [step for step in steps if index in step.first.models]
        judges[index] = ModelJudge(index, own, folder.settings, findings, folder.path / "replay")
        judges[index].check_start()
        if not all(ranks.check_tensor_ranks_rows(step, index, findings) for step in own):
            return
        ranks.check_rows(own, index, findings)
    has_replicas = len(steps[0].ranks) > 1
    if has_replicas and not ranks.check_first_weights(steps[0], findings):
        return
    for step in steps:
        agree = not has_replicas or ranks.check_gradients_agree(step, findings)
        are_known = check_clipping(step, findings) if agree else not any(clip.is_early for clip in step.first.clips)
        for index in step.first.models:
            judges[index].check_step(step, gradients_are_known=are_known, ranks_agree=agree)
        # Once the ranks have different weights, the first rank's say nothing about the others' outputs.
        if not agree or (has_replicas and not ranks.check_weights_agree(step, findings)):
            break
    check_updates(steps[: step.number], findings)
    for each in judges.values():
        each.finish()


def _describe(steps: list[RecordedStep], result: Result, findings: ScriptFindings) -> None:
    step = steps[0]
    models = {index: model for each in steps for index, model in each.first.models.items()}
    index = min(step.first.models)
    model = models[index]
    result.config = {
        "model": {"name_or_path": model.source, "classes": [each.name for each in models.values()]},
        "parallel": model.setup.layout | {"data": len(step.groups(index))},
        "backend": {"name": model.setup.engine},
        "dtype": dtype_name(step.dtype),
    }
    result.ranks = [each.usage for each in steps[-1].ranks if each.usage]
    result.environment = describe_environment(result.ranks[0].device.partition(":")[0])
    for each in steps:
        rates = (update.settings.get("lr") for update in each.updates.values())
        findings.step(each.number).learning_rate = next(rates, None)
    findings.notes += _blind_spots(steps)


def _blind_spots(steps: list[RecordedStep]) -> Iterator[str]:
    models = [model for step in steps for model in step.first.models.values()]
    parameters = [pair for step in steps for pair in step.first.parameters.items()]
    updated = {name for step in steps for name in step.updates}
    if any(model.has_dropout for model in models):
        yield "Dropout was off while the script was watched, and in the replay."
    if any(model.has_batch_norm for model in models):
        yield (
            "Batch norm used its running statistics, on both sides. In training it takes those of each rank's own "
            "rows, unless it is a SyncBatchNorm."
        )
    if outside := updated - {name for name, each in parameters if each.aliases}:
        yield f"Of {count(len(outside), 'parameter')} outside the model, only the update and the copies were checked."
    if left_out := {name for name, each in parameters if each.aliases and each.trains} - updated:
        yield f"The optimizer lacks {count(len(left_out), 'trainable parameter')}, such as {min(left_out)}."
    if untrained := set().union(*(step.first.untrained for step in steps)):
        yield f"A model that ran without being trained was not checked: {', '.join(sorted(untrained))}."
    if skipped := sum(step.first.skipped for step in steps):
        yield f"{count(skipped, 'step')} overflowed in float16, and went unchecked."
