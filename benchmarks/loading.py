"""Saves a twin of every language-model type, and loads it both as a rank does and with `from_pretrained`."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

from parallelx.errors import first_line
from parallelx.models.catalogue import language_model_classes
from tests.models.loading import differences, folder_spec, saved_twin

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("types", nargs="*", help="only these")
    types = arguments.parse_args().types or list(language_model_classes())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = [_outcome(name) for name in types]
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


if __name__ == "__main__":
    main()
