"""Saves a twin of every language-model type, and loads it both as a rank does and with `from_pretrained`.

With --initial, it compares a meta model's first weights with those of the same model built on the CPU.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

from parallelx.errors import UserError, first_line
from parallelx.models.initial import InitialWeights
from parallelx.models.structure import language_model_classes
from tests.helpers import twin_spec
from tests.models.loading import differences, folder_spec, saved_twin

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("types", nargs="*", help="only these")
    arguments.add_argument("--initial", action="store_true")
    settings = arguments.parse_args()
    types = settings.types or list(language_model_classes())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = [(_initial_outcome if settings.initial else _outcome)(name) for name in types]
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes))))
    sys.exit("differ" in outcomes)


def _outcome(model_type: str) -> str:
    with tempfile.TemporaryDirectory() as temporary:
        folder, scratch = Path(temporary, "model"), Path(temporary, "scratch")
        try:
            type(saved_twin(model_type, folder)).from_pretrained(folder)
        except Exception as error:
            print(f"{model_type}: no twin that transformers saves and loads ({first_line(error)})", flush=True)
            return "have no saved twin"
        spec = folder_spec(folder)
        try:
            found = [f"{dtype}, {each}" for dtype in DTYPES for each in differences(spec, dtype, scratch)]
        except Exception as error:
            found = [f"{type(error).__name__}: {first_line(error)}"]
    if found:
        print(f"{model_type}: {len(found)} differences, such as {'; '.join(found[:3])}", flush=True)
    return "differ" if found else "load the same"


def _initial_outcome(model_type: str) -> str:
    try:
        spec = twin_spec(model_type)
        plain = spec.model_class._from_config(copy.deepcopy(spec.config), dtype=torch.float32)
    except Exception as error:
        print(f"{model_type}: no twin ({first_line(error)})", flush=True)
        return "have no twin"
    try:
        weights = InitialWeights(spec)
        found = [name for name, each in plain.named_parameters() if not _drawn_alike(weights.read(name), each.detach())]
    except UserError as error:
        print(f"{model_type}: {error}", flush=True)
        return "are refused"
    except Exception as error:
        found = [f"{type(error).__name__}: {first_line(error)}"]
    if found:
        print(f"{model_type}: {len(found)} differences, such as {'; '.join(found[:3])}", flush=True)
    return "differ" if found else "start alike"


def _drawn_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """The same zeros but for chance, and a mean and a deviation within six standard errors."""
    if one.equal(other):
        return True
    spread = max(one.std(correction=0), other.std(correction=0))
    close = (
        max((one.mean() - other.mean()).abs(), (one.std() - other.std()).abs()) <= 6 * spread * (2 / one.numel()) ** 0.5
    )
    return bool(((one == 0) != (other == 0)).sum() <= 2) and (one.numel() < 8 or bool(close))


if __name__ == "__main__":
    main()
