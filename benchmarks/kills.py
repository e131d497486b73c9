"""Kills a fine-tuning run's processes at random moments, and fails if a checkpoint is lost or a loss changes."""

import argparse
import contextlib
import random
import tempfile
import threading
import time
from pathlib import Path

import psutil
from chat_samples import save_small_model, write_chats
from grid import fill

import parallelx
from parallelx.jobs.finetune.folder import Checkpoints

# With a save after every step and only one kept, most kills fall into a save or a removal.
RUN = ["task=finetune", "data=chat", "parallel=fsdp2", "task.seq_len=192", "task.save_every=1", "task.keep=1"]


def workers_of(parent: psutil.Process) -> list[psutil.Process]:
    """The parent starts a keeper, that starts the fork server, and its children are the workers."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [worker for keeper in parent.children() for server in keeper.children() for worker in server.children()]
    return []


class Killer(threading.Thread):
    """Kills one of the job's processes or all, up to 0.3 s after a new checkpoint or up to 3 s after their start."""

    def __init__(self, checkpoints: Checkpoints, draws: random.Random) -> None:
        super().__init__(daemon=True)
        self._checkpoints, self._draws = checkpoints, draws
        self.last_seen, self.was_saving = max(checkpoints.steps(), default=0), False

    def run(self) -> None:
        draws, first = self._draws, self.last_seen
        waits_for_save = draws.random() < 0.8
        while len(workers_of(psutil.Process())) < 2 or (waits_for_save and self._look() == first):
            time.sleep(0.02)
        deadline = time.monotonic() + draws.uniform(0, 0.3 if waits_for_save else 3)
        while time.monotonic() < deadline:
            self._look()
            time.sleep(0.002)
        workers = workers_of(psutil.Process())
        self.was_saving = any(self._checkpoints.folder.glob(".step-*"))
        for worker in draws.choice([workers, [draws.choice(workers)]]):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()

    def _look(self) -> int:
        self.last_seen = max([self.last_seen, *self._checkpoints.steps()])
        return self.last_seen


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--kills", type=int, default=50)
    kills, draws, in_saves = arguments.parse_args().kills, random.Random(0), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, path = save_small_model(folder / "model", width=32, layers=2), write_chats(folder / "chat.jsonl", 0.1)
        checkpoints = Checkpoints(folder / "killed")

        def run(place: str, steps: int) -> parallelx.Result:
            own = [f"model={model}", f"data.path={path}", f"task.steps={steps}", f"hydra.run.dir='{folder / place}'"]
            return parallelx.run([*RUN, *own, "wandb.mode=disabled"])

        for number in range(1, kills + 1):
            (killer := Killer(checkpoints, draws)).start()
            result = run("killed", 10**6)
            last, in_saves = max(checkpoints.steps(), default=0), in_saves + killer.was_saving
            print(f"kill {number}: step-{last} is left. {result.reason}", flush=True)
            if last < killer.last_seen or "was killed" not in str(result.reason):
                raise SystemExit(f"step-{killer.last_seen} was lost, or the run ended for another reason.")
        resumed, unbroken = run("killed", last + 2), run("unbroken", last + 2)
    if resumed.verdict != "pass" or resumed.output["losses"] != unbroken.output["losses"]:
        raise SystemExit(resumed.reason or "The losses are not those of the unbroken run.")
    text = f"{kills} kills, {in_saves} of them in a save, lost nothing. All {last + 2} losses are the unbroken run's."
    print(text)
    fill("finetuning.md", "kills", text)


if __name__ == "__main__":
    main()
