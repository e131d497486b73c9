"""Lets a script's first optimizer steps pass as they would without the check, with their dropout."""

import collections
from dataclasses import dataclass, field
from typing import Any

# The rows of so many of the first and of the last skipped steps are noted, for a resume that starts at the wrong ones.
_NOTED_STEPS = 16


@dataclass
class Skipping:
    wanted: int
    done: int = 0
    # By the step's number, the keys of this rank's rows.
    rows: dict[int, list[str]] = field(default_factory=lambda: collections.defaultdict(list))

    @property
    def is_on(self) -> bool:
        return self.done < self.wanted

    def note_call(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        from parallelx.check.row_contents import contents_of
        from parallelx.check.values import tensors_in
        from parallelx.check.watch.calls import named_inputs
        from parallelx.check.watch.engines.base import whole

        if self.done < _NOTED_STEPS or self.wanted - self.done <= _NOTED_STEPS:
            given = tensors_in(named_inputs(getattr(module, "module", module), args, kwargs))
            if not any(each.requires_grad for each in given.values()):
                contents = contents_of({name: whole(each) for name, each in given.items()})
                self.rows[self.done + 1] += [each.key for each in contents]
