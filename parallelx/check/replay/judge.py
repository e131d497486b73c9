"""The verdict on all that a command's ranks recorded."""

import traceback
from collections.abc import Iterator

from parallelx.check.faults import OWN_LOSS, UNTRIED_BACKWARD
from parallelx.check.folder import KEPT_FOLDER, RecordFolder
from parallelx.check.record import MicroBatch, RecordedStep, Slope, WatchedCall
from parallelx.check.replay import ranks, rows, start
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.forms import PlainForms
from parallelx.check.replay.keeping import Keeper
from parallelx.check.replay.losses import Loss, losses_of, separated
from parallelx.check.replay.model import ModelJudge
from parallelx.check.replay.rounding import check_weights_are_finite
from parallelx.check.replay.targets import Rows, check_targets
from parallelx.check.replay.updates import check_clipping, check_updates
from parallelx.check.replay.weighting import Weigher, Weighting, check_router_loss
from parallelx.check.slopes import applied_in_replay
from parallelx.errors import Unsupported, UserError, cause_of
from parallelx.jobs.reporting.text import count
from parallelx.result import Check, Result
from parallelx.utils import gpu
from parallelx.utils.environment import describe_environment
from parallelx.utils.vector_math import settle_kernels
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.tolerance import Tolerance, verdict_on
from parallelx.verdict.reference.reference import dtype_name


def judge(folder: RecordFolder, steps: int) -> Result:
    """Replay the first `steps` recorded steps. A failed check gives `fail`, even if the replay cannot go on."""
    settle_kernels()
    statuses = folder.statuses()
    result, findings = Result("pass"), ScriptFindings(accepted=folder.settings.accepted)
    recorded = [RecordedStep.load(folder, number, len(statuses)) for number in range(1, steps + 1)]
    models = {index for step in recorded for index in step.first.models}
    forms = {index: PlainForms(index, findings, folder.path / "replay") for index in models}
    try:
        if uuid := recorded[0].first.gpu_uuid:
            # The command may have kept off the first GPU, which may be someone else's.
            gpu.switch_to(uuid)
        _describe(recorded, result, findings)
        _replay(recorded, forms, findings)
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
    if skipped := folder.settings.skip:
        findings.note(f"{count(skipped, 'step')} ran unwatched, so step 1 here is the script's step {skipped + 1}.")
    findings.conclude(result)
    if folder.settings.keeps_record:
        _keep_record(Keeper(recorded, forms, folder.path / KEPT_FOLDER), skipped, result)
    return result


def _keep_record(keeper: Keeper, skipped: int, result: Result) -> None:
    try:
        keeper.write(result, skipped)
    except Exception as error:
        reason = f"No record could be kept ({cause_of(error)})."
        if result.verdict in ("pass", "partial"):
            result.notes += filter(None, [result.reason])
            result.verdict, result.reason, result.traceback = "error", reason, traceback.format_exc()
        else:
            result.notes.append(reason)


def _replay(steps: list[RecordedStep], forms: dict[int, PlainForms], findings: ScriptFindings) -> None:
    for step in steps:
        ranks.check_same_models(step)
        _refuse_moving_weights(step)
    if not _check_start(steps, forms, findings):
        return
    rows.check_data_ranks_rows(steps, findings)
    steps = ranks.follow_local_sgd(steps, findings) or steps
    judges = _judges(steps, forms, findings)
    for each in judges.values():
        each.check_calls_without_backward()
    compiled = [slope for index in steps[-1].first.models for slope in judges[index].slopes_when_compiled(steps[-1])]
    _check_slopes(steps, compiled, findings)
    losses, weightings = [], []
    takes_turns = any(step.first.models.keys() != steps[0].first.models.keys() for step in steps)
    for step in steps:
        agree = len(step.ranks) == 1 or ranks.check_gradients_agree(step, findings)
        are_known = check_clipping(step, findings) if agree else not any(clip.is_early for clip in step.first.clips)
        own = [judges[index] for index in step.first.models]
        batches = _counted(step, steps)
        inside = {call: loss for each in own for call, loss in each.read_losses(step, batches).items()}
        apart = separated(batches)
        losses.append(losses_of(batches, inside))
        if losses[-1]:
            options = Weigher(step, findings, takes_turns).weigh(losses[-1], losses_of(apart, inside))
            for each in own:
                options = [each.check_step(step, options, gradients_are_known=are_known, ranks_agree=agree)]
            weightings.append(options[0])
            _conclude_loss(step, options[0], losses[-1], findings)
        # Once the ranks have different weights, the first rank's say nothing about the others' outputs.
        if not agree or (len(step.ranks) > 1 and not ranks.check_weights_agree(step, findings)):
            break
        if not check_weights_are_finite(step, findings):
            return
    _leave_untried_slopes(steps, compiled, findings)
    steps = steps[: step.number]
    if not weightings:
        raise Unsupported("The loss's gradient was zero in every watched step, so nothing was checked. Raise --steps.")
    if all(len(each.targets) > 1 and len(set(each.targets)) == 1 for each in weightings):
        findings.note("All micro-batches had equally many target tokens, so a mean of means would not have shown.")
    _check_data(steps, losses, judges, findings)
    check_updates(steps, findings)


def _refuse_moving_weights(step: RecordedStep) -> None:
    """Refuse a step in which one call gives two results. The record has only the weights from before the update."""
    seen: dict[tuple, WatchedCall] = {}
    limit = Tolerance.of(step.rounding).limit(0.0)
    for call in step.first.calls:
        if not call.outputs or call.draws or call.buffers or call.carried:
            continue
        first = seen.setdefault((call.model, call.section, repr(call.state), call.autocast), call)
        if first is call:
            continue
        for name in call.outputs.keys() & first.outputs.keys():
            one, other = first.outputs[name](), call.outputs[name]()
            if one.shape == other.shape and norm_of(one - other) > limit * norm_of(one):
                raise Unsupported(
                    "The model gives two results for the same rows in one step, as when SAM moves its weights between "
                    "two passes. That cannot be replayed."
                )


def _judges(steps: list[RecordedStep], forms: dict[int, PlainForms], findings: ScriptFindings) -> dict[int, ModelJudge]:
    indices = dict.fromkeys(index for step in steps for index in step.first.models)
    own = {index: [step for step in steps if index in step.first.models] for index in indices}
    return {index: ModelJudge(index, own[index], findings, forms[index]) for index in indices}


def _check_start(steps: list[RecordedStep], forms: dict[int, PlainForms], findings: ScriptFindings) -> bool:
    """Returns whether the steps can be judged. After a fault here, all that follows is wrong for the same reason."""
    first, has_replicas = steps[0], len(steps[0].ranks) > 1
    if (has_replicas and not ranks.check_process_group(first, findings)) or not start.check_memory(first, findings):
        return False
    for index, each in _judges(steps, forms, findings).items():
        own = [step for step in steps if index in step.first.models]
        start.check_model(each.forms.plain(own[0]), findings)
        if not all(rows.check_tensor_ranks_rows(step, index, findings) for step in own):
            return False
        if not ranks.start_alike(first):
            each.try_forward(own[0])
    if "uninitialised memory" in findings.diagnoses or (findings.diagnoses and not first.has_finite_outputs):
        return False
    if not has_replicas:
        return True
    return ranks.check_first_weights(first, findings) and ranks.check_optimizer_states(first, findings)


def _counted(step: RecordedStep, steps: list[RecordedStep]) -> list[MicroBatch]:
    """The micro-batches that count in the step's gradient.

    One whose gradient is cleared again is left out as a warm-up, unless later steps do that too.
    """
    later = [call for each in steps[1:] for rank in each.ranks for call in rank.calls]
    return step.micro_batches(with_cleared=not later or any(call.was_cleared for call in later))


def _check_slopes(steps: list[RecordedStep], compiled: list[Slope], findings: ScriptFindings) -> None:
    """`compiled` are those that the replay has measured in the last step."""
    slopes = [(step.number, slope) for step in steps for slope in step.first.slopes]
    slopes += [(steps[-1].number, slope) for slope in compiled]
    for number, slope in slopes:
        which = f"the backward of {slope.function}, in {slope.place},"
        if slope.outcome == "meant":
            findings.note(f"{slope.function}'s forward is an identity or a step function, so its backward is trusted.")
        elif slope.outcome == "measured":
            check = verdict_on("slopes", slope.error, slope.limit, slope.place, "wrong backward")
            seen = f"{which} is {slope.error:.1%} off the numerical gradient of its forward."
            if check.passed or not findings.takes_as_intended("wrong backward", seen):
                findings.add(check, number, is_explained=True)
                if not check.passed:
                    findings.diagnose("wrong backward", seen)


def _leave_untried_slopes(steps: list[RecordedStep], compiled: list[Slope], findings: ScriptFindings) -> None:
    """One that stands in for stock code has been judged by that: the plain model has done without it."""
    for slope in [*(slope for step in steps for slope in step.first.slopes), *compiled]:
        if slope.outcome == "untried" and (slope.function in applied_in_replay or not slope.is_in_a_model):
            which = f"the backward of {slope.function}, in {slope.place},"
            findings.leave_unchecked(
                UNTRIED_BACKWARD, f"{which} is hand-written, and could not be run alone to test it."
            )


def _conclude_loss(step: RecordedStep, weighting: Weighting, losses: list[Loss], findings: ScriptFindings) -> None:
    if weighting.obstacle:
        what = f"the loss itself was not checked, nor how it weights ranks and micro-batches: {weighting.obstacle}."
        return findings.leave_unchecked(OWN_LOSS, what)
    check_router_loss(step, weighting, losses, findings)
    if weighting.is_right:
        detail = f"{sum(weighting.targets):g} target tokens in step {step.number}, each with the right weight"
        findings.add(Check("loss", True, None, None, detail=detail), step.number)
    if weighting.remark:
        findings.note(weighting.remark)
    if any(loss.has_other_terms or len(loss.main) < len(loss.terms) for loss in losses):
        findings.note("The loss has extra terms, such as a router's. Their weights were taken from the script.")


def _check_data(
    steps: list[RecordedStep], losses: list[list[Loss]], judges: dict[int, ModelJudge], findings: ScriptFindings
) -> None:
    """Look for the faults in the rows that one device would have too."""
    rows.check_repeats(steps, losses, findings)
    encoder_decoders = {index for step in steps for index, each in step.first.models.items() if each.is_encoder_decoder}
    texts = [[each for loss in own for each in Rows.of(loss, encoder_decoders)] for own in losses]
    for index, judge in judges.items():
        for step, own in zip(steps, texts, strict=True):
            if index in step.first.models and findings.has_passed("outputs") and judge.check_packing(step, own):
                break
        last = next((step for step in reversed(steps) if index in step.first.models), None)
        if last and (own := [each for in_step in texts for each in in_step if each.call.model == index]):
            check_targets(own, judge.forms.plain(last).weightless(), findings)


def _describe(steps: list[RecordedStep], result: Result, findings: ScriptFindings) -> None:
    step = steps[0]
    models = {index: model for each in steps for index, model in each.first.models.items()}
    model, findings.framework = models[min(step.first.models)], step.first.framework
    result.config = {
        "model": {"name_or_path": model.source, "classes": [each.name for each in models.values()]},
        "parallel": model.setup.layout | {"data": len(step.groups)},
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
    if any(model.dropout for model in models) or steps[-1].first.functional_dropout:
        yield "Dropout was off while the script was watched, and in the replay."
    if any(model.batch_norms for model in models):
        yield (
            "Batch norm used its running statistics, on both sides. In training it takes those of each rank's own "
            "rows, unless it is a SyncBatchNorm."
        )
    if outside := updated - {name for name, each in parameters if each.aliases}:
        yield f"Of {count(len(outside), 'parameter')} outside the model, only updates and replicas were checked."
    if read := {name for step in steps for names in step.first.read_directly.values() for name in names}:
        yield f"The script reads {min(read)} outside the model's calls. That part of its gradient was not checked."
    if untrained := set().union(*(step.first.untrained for step in steps)):
        yield f"A model that ran without being trained was not checked: {', '.join(sorted(untrained))}."
    if skipped := sum(step.first.skipped for step in steps):
        yield f"{count(skipped, 'step')} overflowed in float16, and went unchecked."
