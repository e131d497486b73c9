"""Names what, other than its matrix products, costs a step the most time."""

import collections
import statistics

from parallelx.result import RankProfile


def largest_loss(ranks: list[RankProfile], seconds: float, slowest_collective: str | None) -> str:
    """A sentence that names the cause whose removal would shorten the step most, with advice."""
    stages = collections.defaultdict(list)
    for rank in ranks:
        stages[rank.stage].append(rank)
    # The least on any rank, since any more than that is one rank's own problem.
    least = {part: min(getattr(rank, part) for rank in ranks) for part in ("python", "operators", "optimizer")}
    losses = [
        (least["python"], "Python", "Give each call more tokens, or set compile=inductor."),
        (least["operators"], "operators other than products", "compile=inductor fuses them."),
        (least["optimizer"], "the optimizer", "Take more tokens in a step, or shard it with parallel.zero=1."),
    ]
    if len(ranks) > 1:
        cause = f"collectives, most of it {slowest_collective}" if slowest_collective else "collectives"
        exchanging = statistics.fmean(rank.collectives for rank in ranks)
        losses.append((exchanging, cause, "Make that axis smaller, or keep it on faster links."))
    for peers in stages.values():
        *others, slowest = sorted(peers, key=lambda rank: rank.working)
        if others:
            extra = slowest.working - statistics.median(rank.working for rank in others)
            advice = "Look for other load on its device, or for rows that are longer than its peers'."
            losses.append((extra, f"rank {slowest.rank}, which is slower than its peers", advice))
    if len(stages) > 1:
        work = {stage: statistics.median_low(rank.working for rank in peers) for stage, peers in stages.items()}
        busiest = max(work, key=work.__getitem__)
        cause = f"stage {busiest}, which has more work than the others"
        extra = work[busiest] - statistics.fmean(work.values())
        losses.append((extra, cause, "Move layers with parallel.stage_layers."))
        bubble = min(rank.waiting for rank in ranks)
        trains = any(rank.optimizer for rank in ranks)
        advice = "or try parallel.schedule=zbv." if trains else "or, to generate, use the tensor axis."
        losses.append((bubble, "the pipeline's bubble", f"Raise parallel.microbatches, {advice}"))
    lost, cause, advice = max(losses)
    return f"The largest loss, {lost / seconds:.0%} of the step, is to {cause}. {advice}"
