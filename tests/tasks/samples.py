"""Small made-up data for each task, whose right answers are known, and a quick model of each."""

from functools import cache

import numpy as np
import polars as pl
import soundfile
from tasks.reviews import reviews

import gatewise

#: One size everywhere, so that the tests share their kernels.
SMALL = {"hidden_size": 16, "layers": 1}
TONES = {"do": 400, "re": 900, "mi": 1800}
DIGITS = ["zero", "one", "two", "three"]


def waves(count, seed=0):
    """Two channels of unequal length; the label says whether they swing together."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(["together", "apart"], count).tolist()
    swings = (np.sin(np.arange(rng.integers(8, 20)) + rng.uniform(0, 6)) for _ in labels)
    signs = (1 if label == "together" else -1 for label in labels)
    return [
        np.stack([swing, 50 + sign * swing], 1).round(3) for swing, sign in zip(swings, signs, strict=True)
    ], labels


def long_table(arrays, **per_sequence):
    lengths = [len(array) for array in arrays]
    values = np.concatenate(arrays)
    return pl.DataFrame(
        {
            "id": np.repeat([f"s{number}" for number in range(len(arrays))], lengths),
            "step": np.concatenate([np.arange(length) for length in lengths]),
            "a": values[:, 0],
            "b": values[:, 1],
            **{name: np.repeat(each, lengths) for name, each in per_sequence.items()},
        }
    )


def river(days, seed=0):
    """The flow follows the rain of the three days before, so today's inputs alone say nothing."""
    rng = np.random.default_rng(seed)
    rain = rng.exponential(size=days).round(2)
    flow = 100 + np.convolve(rain, [0, 3, 2, 1])[:days]
    dates = np.datetime64("2020-01-01") + np.arange(days)
    return pl.DataFrame({"date": dates, "rain": rain, "heat": rng.normal(size=days).round(2), "flow": flow})


def sentences(count, seed=0):
    """Names, mostly new ones, are people after "met" and places after "visited"."""
    rng = np.random.default_rng(seed)
    tokens, tags = [], []
    for _ in range(count):
        verb, kind = [("met", "PER"), ("visited", "LOC")][rng.integers(2)]
        name = ["".join(rng.choice(list("abcdefg"), 4)).title() for _ in range(rng.integers(1, 3))]
        tokens.append(["we", verb, *name, rng.choice(["today", "أمس"]).item()])
        tags.append(["O", "O", f"B-{kind}", *[f"I-{kind}"] * (len(name) - 1), "O"])
    return tokens, tags


def story(lines, seed=0):
    """Each line makes one choice of two, so a perfect model pays log 2 for it."""
    endings = np.random.default_rng(seed).choice(["cat says meow", "dog says woof"], lines)
    return [f"the {ending}" for ending in endings]


def shops(days=120, seed=0):
    """Weekly series of very different sizes. A promotion, known ahead, adds half."""
    rng = np.random.default_rng(seed)
    frames = []
    for name, size in (("large", 5000.0), ("medium", 300.0), ("small", 2.0)):
        promotion = (rng.random(days) < 0.2).astype(int)
        usual = size * (2 + np.sin(2 * np.pi * np.arange(days) / 7) + 0.03 * rng.normal(size=days))
        dates = np.datetime64("2024-01-01") + np.arange(days)
        cells = {"unique_id": name, "ds": dates, "y": usual.round(3), "promotion": promotion, "kind": name[0]}
        frames.append(pl.DataFrame(cells | {"sales": (usual + size * promotion).round(3)}))
    return pl.concat(frames)


def spellings(count, seed=0):
    rng = np.random.default_rng(seed)
    numbers = [rng.integers(4, size=rng.integers(1, 4)) for _ in range(count)]
    return ["".join(map(str, each)) for each in numbers], [
        " ".join(DIGITS[n] for n in each) for each in numbers
    ]


def melody(words, rate=8000, seed=0):
    time = np.arange(rate // 10) / rate
    notes = [np.sin(2 * np.pi * TONES[word] * time) * np.hanning(len(time)) / 3 for word in words.split()]
    samples = np.concatenate(notes)
    return (samples + 0.003 * np.random.default_rng(seed).normal(size=len(samples))).astype(np.float32)


def melodies(count, seed=0, longest=3):
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice(list(TONES), rng.integers(1, longest + 1))) for _ in range(count)]
    return [(melody(text, seed=number), 8000) for number, text in enumerate(texts)], texts


def write_sounds(folder, sounds, **columns):
    (folder / "sounds").mkdir(exist_ok=True)
    names = [f"sounds/{number}.wav" for number in range(len(sounds))]
    for name, (samples, rate) in zip(names, sounds, strict=True):
        soundfile.write(folder / name, samples, rate)
    pl.DataFrame({"path": names, **columns}).write_csv(folder / "sounds.csv")
    return folder / "sounds.csv"


#: For each kind of model: its class, its data, and options that make it learn in a moment.
RECIPES = {
    "text": ("Classifier", lambda: reviews(60), {"epochs": 2, "batch_size": 8, "hidden_size": 64}),
    "signals": ("Classifier", lambda: waves(60), {"epochs": 12, "learning_rate": 0.02}),
    "steps": (
        "Regressor",
        lambda: (river(700),),
        {"target": "flow", "window": 12, "epochs": 15, "learning_rate": 0.03},
    ),
    "tagger": (
        "Tagger",
        lambda: sentences(250),
        {"epochs": 8, "batch_size": 10, "learning_rate": 0.02, "dropout": 0.1},
    ),
    "words": (
        "LanguageModel",
        lambda: (story(400),),
        {"epochs": 6, "window": 10, "batch_size": 8, "learning_rate": 0.03},
    ),
    "forecaster": ("Forecaster", lambda: (shops(),), {"epochs": 6, "batch_size": 16, "learning_rate": 0.01}),
    "seq2seq": (
        "Seq2Seq",
        lambda: spellings(300),
        {"epochs": 15, "batch_size": 16, "learning_rate": 0.02, "dropout": 0},
    ),
    "transcriber": (
        "Transcriber",
        lambda: melodies(60),
        {"epochs": 30, "batch_size": 6, "learning_rate": 0.02, "dropout": 0.05, "unidirectional": True},
    ),
}


def untrained(name, **changes):
    """A model and the arguments of its `fit`."""
    class_name, data, options = RECIPES[name]
    return getattr(gatewise, class_name)(**SMALL | options | changes), data()


@cache
def trained(name):
    model, data = untrained(name)
    return model.fit(*data)
