"""Counts the times that a rank waits for its device in a training step and for a decoded token.

It runs on the tests' simulated device, so it needs no GPU and says nothing about speed.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from grid import table

sys.path.insert(0, str(Path(__file__).parents[1]))

import parallelx
from tests.parallelize.scripts import run_on_ranks
from tests.simulated import SITE

LAYOUTS = ["tp2", "pp2", "dp2", "fsdp2", "fsdp4_replicas2", "dp2_pp2", "fsdp2_tp2_pp2"]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("layouts", nargs="*", default=LAYOUTS)
    arguments.add_argument("--model-type", default="llama")
    settings = arguments.parse_args()
    sys.path.insert(0, str(SITE))
    rows, missed = [], False
    for layout in settings.layouts:
        size, options = parallelx.Layout.from_name(layout).world_size, {"layout": layout, "kind": settings.model_type}
        with tempfile.TemporaryDirectory() as folder:
            ranks = run_on_ranks("tests.gpu.host_syncs", "count", size, Path(folder), on_gpu=True, **options)
        for work in ranks[0]:
            ours, plain = max((rank[work] for rank in ranks), key=lambda pair: pair[0].total())
            rows.append(
                [layout, work, f"{ours.total():g}", f"{plain.total():g}", _lines(ours - plain), _lines(ours & plain)]
            )
            missed |= bool(ours - plain)
    print(table(["Layout", "Work", "The rank with most", "Plain transformers", "Added at", "In both at"], rows))
    sys.exit(missed)


def _lines(syncs: Counter) -> str:
    return ", ".join(f"{line} ({number:g})" for line, number in syncs.most_common())


if __name__ == "__main__":
    main()
