"""Published networks against other runtimes. Prints Markdown tables.

    python -m benchmarks.stream_networks FOLDER [--only PART ...] [--files TEXT ...]

FOLDER holds the files that `stream_files.py` names, and the recording noisy-speech.wav.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import stream_files
from benchmarks.speed.timing import check, race, table
from benchmarks.stream_files import FRAMES, expected, peers

BATCH = 32


def _as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


def _bound(method, inputs):
    first, *others = inputs
    return partial(method, inputs[first], **{name: inputs[name] for name in others})


def _stepped(stream, network):
    stream.reset()
    found = [_as_list(_bound(stream.step, network.frame(step))()) for step in range(FRAMES)]
    return [np.stack(own) for own in zip(*found, strict=True)]


def _against_peers(network, ours, inputs, feeds, threads=(1,)):
    """Our time, the best peer's time and its name. A peer whose first result differs is left out."""
    wanted, contenders = _as_list(ours()), {"ours": [ours]}
    for count in threads:
        for name, call in peers(network, feeds | inputs, count).items():
            try:
                check(name, call(inputs), wanted, 1e-3)
            except (AssertionError, ValueError) as error:
                print(f"{network.path.name}: {name} is left out: {error}", file=sys.stderr)
            else:
                contenders.setdefault(name, []).append(partial(call, inputs))
    times = race(contenders)
    own, best = times.pop("ours"), min(times, key=times.get)
    return own, times[best], best


def frames(networks):
    """A peer gets one frame of a file for whole sequences too, though it then keeps no state."""
    ratios = []

    def row(network):
        stream = network.stream()
        pairs = zip(_stepped(stream, network), expected(network), strict=True)
        error = max(np.abs(ours[-len(theirs) :] - theirs).max() for ours, theirs in pairs)
        stream.reset()
        frame = network.frame(FRAMES // 2)
        ours, theirs, peer = _against_peers(
            network, _bound(stream.step, frame), frame, network.fixed_inputs()
        )
        ratios.append(theirs / ours)
        return (
            network.path.name,
            f"{error:.0e}",
            f"{ours * 1e6:.1f}",
            f"{theirs * 1e6:.0f}",
            peer,
            f"{ratios[-1]:.1f}",
        )

    table(["File", "Largest error", "µs", "Peer, µs", "Fastest peer", "Ratio"], map(row, networks))
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}")


def _decibels(found, exact):
    """The signal-to-error ratio of the worst output."""
    return min(
        20 * np.log10(np.linalg.norm(b) / np.linalg.norm(a - b)) for a, b in zip(found, exact, strict=True)
    )


def precision(networks):
    def row(network):
        streams = {name: network.stream(precision=name) for name in ("float32", "float16", "int8")}
        results = {name: _stepped(stream, network) for name, stream in streams.items()}
        times = race({name: [_bound(stream.step, network.frame(0))] for name, stream in streams.items()})
        cells = [network.path.name, f"{network.path.stat().st_size / 1e6:.1f}"]
        for name in ("float16", "int8"):
            cells += (
                f"{times['float32'] / times[name]:.2f}",
                f"{_decibels(results[name], results['float32']):.0f}",
            )
        return cells

    large = (network for network in networks if network.path.stat().st_size > 1e6 and network.is_onnx)
    table(["File", "MB", "float16, speed-up", "dB", "int8, speed-up", "dB"], map(row, large))


def clips(networks):
    def row(network, threads):
        stream, sequence = network.stream(threads=threads), network.sequence()

        def run():
            stream.reset()
            return _bound(stream.run, sequence)()

        ours, theirs, peer = _against_peers(network, run, sequence, {}, sorted({1, threads}))
        return (
            network.path.name,
            threads,
            f"{ours * 1e3:.1f}",
            f"{theirs * 1e3:.1f}",
            peer,
            f"{theirs / ours:.1f}",
        )

    whole = [network for network in networks if network.time_axis and network.path.stat().st_size > 1e6]
    header = [f"`run` of {FRAMES:,} frames", "Threads", "ms", "Peer, ms", "Fastest peer", "Ratio"]
    table(header, (row(network, threads) for network in whole for threads in (1, 2)))


def batches(networks):
    def row(network):
        frame = network.frame(FRAMES // 2, BATCH)
        feeds = {
            name: np.repeat(own, BATCH, 1) if own.ndim else own
            for name, own in network.fixed_inputs().items()
        }
        step = _bound(network.stream(batch=BATCH, threads=2).step, frame)
        ours, theirs, peer = _against_peers(network, step, frame, feeds, (1, 2))
        return network.path.name, f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", peer, f"{theirs / ours:.1f}"

    # The other files have a batch of 1 written into them.
    free = (network for network in networks if network.path.name.startswith(("silero_vad.onnx", "nsnet2")))
    table([f"Batch {BATCH}, two threads", "µs", "Peer, µs", "Fastest peer", "Ratio"], map(row, free))


_FIRST_OUTPUT = """
import pickle, sys, gatewise
path, roles = pickle.load(sys.stdin.buffer)
first, *others = roles["example"].items()
gatewise.Stream(path, **roles).step(first[1], **dict(others))
print(flush=True)
"""


def _seconds_to_first_output(network, cache):
    given, start = pickle.dumps((str(network.path), network.roles())), time.perf_counter()
    settings = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": os.environ | {"GATEWISE_CACHE": cache},
    }
    with subprocess.Popen([sys.executable, "-c", _FIRST_OUTPUT], **settings) as process:
        process.stdin.write(given)
        process.stdin.close()
        assert process.stdout.readline()
        return time.perf_counter() - start


def start(networks):
    def row(network):
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (_seconds_to_first_output(network, cache) for _ in range(4))
        return network.path.name, f"{cold:.1f}", f"{statistics.median(warm):.2f}"

    table(["First output", "Cold cache, s", "Warm cache, s"], (row(own) for own in networks if own.is_onnx))


PARTS = {part.__name__: part for part in (frames, precision, clips, batches, start)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.stream_networks", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--files", nargs="+", default=[""], help="parts of their names; default: all")
    arguments = parser.parse_args()
    listed = stream_files.networks(arguments.folder)
    for chosen in arguments.only:
        PARTS[chosen]([own for name, own in listed.items() if any(text in name for text in arguments.files)])
