"""A one-way transcriber as a keyword spotter: its errors on clips and in a stream, and its false words.

    python -m benchmarks.tasks.keywords FOLDER NOISE [--seeds 0 1 2]

FOLDER has `train` and `test`, each with a folder of clips for each word. NOISE is a sound at the same sample
rate, which training never hears. The stream is 100 test clips with pauses of 0.2 to 1.5 s between them.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein

import gatewise


def heard(model, samples, rate):
    listener = model.listener(rate)
    blocks = np.array_split(samples, len(samples) // (rate // 10))
    return [word for block in blocks for word in listener.hear(block)] + listener.hear(last=True)


def joined(paths, rate, rng):
    """The samples, and the seconds at which each clip starts and ends."""
    pieces = []
    for path in paths:
        pieces += [np.zeros(int(rate * rng.uniform(0.2, 1.5))), soundfile.read(path)[0]]
    return np.concatenate(pieces), np.cumsum(list(map(len, pieces))).reshape(-1, 2) / rate


def measure(model, folder, noise, rate):
    rng = np.random.default_rng(0)
    paths = rng.permutation(sorted((folder / "test").glob("*/*")))[:100]
    said, (stream, spans) = [path.parent.name for path in paths], joined(paths, rate, rng)
    speech_level = np.median([soundfile.read(path)[0].std() for path in paths])
    noisy = stream + np.resize(noise, len(stream)) / noise.std() * speech_level * 10 ** (-10 / 20)
    started = time.process_time()
    words = heard(model, stream, rate)
    load = (time.process_time() - started) / spans[-1, 1]
    starts, ends = spans.T
    return {
        "wer on clips": model.evaluate(folder / "test")["wer"],
        "in the stream": Levenshtein.distance(said, [word.text for word in words]) / len(said),
        "with noise 10 dB down": Levenshtein.distance(said, [w.text for w in heard(model, noisy, rate)])
        / len(said),
        "times inside a clip": np.mean(
            [((starts <= word.time) & (word.time <= ends)).any() for word in words]
        ),
        "false words a minute in noise": len(heard(model, noise, rate)) / (len(noise) / rate / 60),
        "in 10 minutes of silence": len(heard(model, np.zeros(600 * rate, np.float32), rate)),
        "share of a core": load,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("noise", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        started = time.process_time()
        model = gatewise.Transcriber(unidirectional=True, seed=seed).fit(arguments.folder / "train")
        figures = {"core-seconds to train": time.process_time() - started}
        figures |= measure(model, arguments.folder, *soundfile.read(arguments.noise))
        print(
            f"seed {seed}:", "; ".join(f"{name} {value:.3g}" for name, value in figures.items()), flush=True
        )


if __name__ == "__main__":
    main()
