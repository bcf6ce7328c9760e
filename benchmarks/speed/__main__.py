import argparse
import os
import shlex

from benchmarks.speed import avx2

parser = argparse.ArgumentParser("python -m benchmarks.speed", description="Prints Markdown tables.")
parser.add_argument(
    "--only",
    nargs="+",
    choices=["layers", "steps", "cells", "loops", "heads", "transformers", "limits", "neighbour"],
    help="default: all",
)
parser.add_argument("--random", type=int, metavar="SEED", help="draw the layers' shapes from this seed")
parser.add_argument("--layers", nargs="+", default=["LSTM", "GRU", "RNN"], choices=["LSTM", "GRU", "RNN"])
parser.add_argument("--cells", nargs="+", metavar="NAME", help="default: all")
parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
parser.add_argument("--command", metavar="ARGUMENTS", help="a gatewise command to time beside a busy process")
parser.add_argument("--rounds", type=int, default=5, help="the turns that each contender gets")
parser.add_argument("--chart", metavar="PNG", help="draw the layers' ratios")

if __name__ == "__main__":
    arguments = parser.parse_args()
    # OpenVINO sends no usage reports under CI.
    os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")
    if arguments.avx2:
        avx2.hold()

    from benchmarks.speed import (
        cells,
        heads,
        layers,
        limits,
        loops,
        neighbour,
        steps,
        timing,
        transformers_models,
    )
    from gatewise.cells import CELLS

    timing.ROUNDS = arguments.rounds
    shapes = layers.SHAPES if arguments.random is None else layers.random_shapes(arguments.random)
    parts = {
        "layers": lambda: layers.run(shapes, arguments.layers, arguments.chart),
        "steps": steps.run,
        "cells": lambda: cells.run(arguments.cells or list(CELLS)),
        "loops": loops.run,
        "heads": heads.run,
        "transformers": transformers_models.run,
        "limits": limits.run,
        "neighbour": lambda: neighbour.run(shlex.split(arguments.command or "")),
    }
    for name in arguments.only or parts:
        parts[name]()
