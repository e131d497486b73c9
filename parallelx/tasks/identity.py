"""What a resumed run must share with the saved one to be on the same loss curve. The parent reads it without torch."""

import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from parallelx.config.schema import Config, DataConfig
from parallelx.utils.redaction import redact

# Data may move. The rows are compared as they are read.
_DATA_SOURCES = {"path", "subset", "split", "encoding", "eval_path", "eval_split", "eval_rows"}
# Keys that earlier releases lack. They are entries only where they are set, so that to lack one is to have it off.
_OPTIONAL = (
    *("model.quantization", "data.add_tokens"),
    *("adapter.modules_to_save", "adapter.use_dora", "adapter.use_rslora"),
)
# The keys that decide the losses. The layout, the machine and how often the run saves or checks do not.
_DECIDING: dict[str, Any] = {
    "model": {"name_or_path", "revision", "weights", "size", "architecture", "dimensions", "config", "quantization"},
    "task": {
        *("batch_size", "seq_len", "lr", "weight_decay", "clip", "dropout", "resume"),
        *("warmup_steps", "warmup_ratio", "lr_schedule"),
    },
    "optimizer": True,
    "loss": True,
    "adapter": {"name", "r", "alpha", "dropout", "targets", "path", "modules_to_save", "use_dora", "use_rslora"},
    "data": set(DataConfig.model_fields) - _DATA_SOURCES,
    "dtype": True,
    "seed": True,
}


@dataclass
class RunIdentity:
    """An entry that only one of two releases has is not compared."""

    # By dotted key.
    settings: dict[str, Any]
    # The fingerprints of the files that the settings name.
    inputs: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, inputs: dict[str, str] | None = None) -> "RunIdentity":
        settings = redact(config.flattened(include=_DECIDING))
        settings = {key: value for key, value in settings.items() if value or key not in _OPTIONAL}
        if config.data.name == "prompts":
            settings["the checksum of task.prompts"] = zlib.crc32(json.dumps(config.task.prompts).encode())
        return cls(settings, inputs or {})

    def changed_settings(self, saved: "RunIdentity") -> list[str]:
        before = redact(saved.settings)
        keys = [key for key in before if key in self.settings]
        keys += [key for key in _OPTIONAL if (key in before) != (key in self.settings)]
        # An optimizer's arguments, and a loss's, are keys only where they are given.
        groups = tuple(group for group in ("optimizer.", "loss.") if f"{group}name" in before)
        keys += [key for key in sorted(before.keys() ^ self.settings.keys()) if key.startswith(groups)]
        return [key for key in keys if before.get(key) != self.settings.get(key)]

    def changed_inputs(self, saved: "RunIdentity") -> list[str]:
        return [name for name, now in self.inputs.items() if saved.inputs.get(name, now) != now]

    def describe(self, keys: list[str], saved: "RunIdentity") -> str:
        return redact(", ".join(f"{key} was {saved.settings.get(key)} and is {self.settings.get(key)}" for key in keys))
