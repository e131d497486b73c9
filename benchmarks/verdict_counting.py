"""A fine-tuning task whose judges append their FLOP for each request to the file that VERDICT_COUNTS names."""

import json
import os

from torch.utils.flop_counter import FlopCounterMode

from parallelx.jobs.finetune import judges
from parallelx.tasks.finetune import Finetune
from parallelx.tasks.steps import STEPS

_answer = judges._answer


class Counted(Finetune):
    def modules(self) -> list[str]:
        """The fork server imports this module, and so every judge is a fork that counts."""
        return [*super().modules(), __name__]


def counting(request, *arguments):
    if not (path := os.environ.get("VERDICT_COUNTS")):
        return _answer(request, *arguments)
    with FlopCounterMode(display=False) as counter:
        answer = _answer(request, *arguments)
    if request.function is judges.replay_share:
        _, steps, rank, _ = request.arguments
    elif request.function is judges.judge_window:
        rank, steps = 0, list(request.arguments[0][0].observation.values[STEPS].batches)
    else:
        return answer
    with open(path, "a") as file:
        print(json.dumps([rank, steps, counter.get_total_flops()]), file=file)
    return answer


judges._answer = counting
