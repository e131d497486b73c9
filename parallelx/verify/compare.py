"""The evidence that a task's checks are made from. See docs/verdict.md."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from parallelx.result import Check, Coverage, LayerError
from parallelx.verify.distance import Distance, distance_between
from parallelx.verify.explain import explain
from parallelx.verify.modules import ModuleVerdict
from parallelx.verify.observation import Observation
from parallelx.verify.replay import Replayer, Weights
from parallelx.verify.tolerance import Tolerance, verdict_on

_REPLAYS = itertools.count()


@dataclass
class Evidence:
    """Our observation beside the reference's, and the means to replay what the ranks recorded."""

    ours: Observation
    # The plain model at the job's dtype, the widest run of it, and the run whose distance from that is the noise.
    plain: Observation
    truth: Observation
    noise_run: Observation
    dtype: torch.dtype
    plain_runner: Callable[[], Any]
    replayer: Replayer = field(default_factory=Replayer.of_nothing)
    # What the checks add to the result.
    layers: list[LayerError] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    notes: list[str] = field(default_factory=list)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.dtype)

    @property
    def yardstick(self) -> Observation:
        """The released name of `noise_run`."""
        return self.noise_run

    def output(
        self, name: str, *, mask: torch.Tensor | None = None, ours: str | None = None, noise: float = 0.0
    ) -> Check:
        """Compare the vectors along the last dim at the positions in `mask`. `noise` is a floor for the noise."""
        shape, actual = self.truth.stored[name].shape, self.ours.stored.get(ours or name)
        if actual is None or actual.shape != shape:
            found = "missing" if actual is None else f"of shape {actual.shape}"
            return Check(
                name, False, None, None, name, f"{found}, where the reference has {shape}", where_kind="output"
            )
        sides = self.ours.reader(ours or name), self.truth.reader(name), self.noise_run.reader(name)

        def distance_in(rows: slice) -> Distance:
            actual, truth, noisy = (side.rows(rows) for side in sides)
            positions = None if mask is None else mask[rows]
            return distance_between(actual, truth, noisy, self.tolerance, mask=positions, noise=noise)

        distance, rows = max(((distance_in(rows), rows) for rows in sides[0].spans()), key=lambda pair: pair[0].share)
        check = verdict_on(name, distance.error, distance.limit, name)
        if not check.passed:
            likeness = explain(sides[0].rows(rows), sides[1].rows(rows), ranks=self.replayer.ranks)
            check.detail = f"judged by {distance.measure}" + (f"; {likeness}" if likeness else "")
            check.where_kind = "output"
        elif distance.resolution > self.tolerance.too_noisy:
            check.decided, check.detail = False, "the plain model's own are too noisy to decide"
        self.coverage.smallest_fault.setdefault("outputs", distance.resolution)
        return check

    def replayed(
        self,
        observe: Callable[[Any, Observation], None],
        stretch: str,
        batch: dict[str, Any],
        weights: Weights | None = None,
    ) -> "Evidence":
        """This evidence with a reference that `observe` makes anew, from our `weights` and our routing in `stretch`."""

        def work(plain: Any) -> Observation:
            observation = Observation(self.replayer.folder / f"replay{next(_REPLAYS)}")
            observe(plain, observation)
            return observation

        truth, noise_run = self.replayer.whole(work, stretch, batch, weights)
        return dataclasses.replace(self, truth=truth, noise_run=noise_run)

    def with_modules(self, check: Check, modules: ModuleVerdict | None) -> Check:
        """Combine an end-to-end check with the replay of the modules that lead to it, under the check's name.

        A module's failure comes first, as it says where. Modules that pass can decide where the ends are too noisy.
        """
        if modules is None:
            return check
        self.coverage.replayed_modules = max(self.coverage.replayed_modules, len(modules.layers))
        self.note_resolution("modules", modules.resolution)
        own = dataclasses.replace(modules.check, name=check.name)
        if not own.passed:
            self.layers[:] = self.layers or modules.layers
            return own
        if check.passed and not check.decided and own.decided:
            own.detail = f"{own.detail}; end to end, the plain model is too noisy to decide"
            return own
        return check if not check.passed else dataclasses.replace(check, detail=check.detail or own.detail)

    def note_resolution(self, kind: str, limit: float) -> None:
        smallest = self.coverage.smallest_fault
        smallest[kind] = max(limit, smallest.get(kind) or 0.0)
