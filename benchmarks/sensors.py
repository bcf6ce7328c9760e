"""The classifier and the regressor on logs, small sets and several labels, with default settings.

    python -m benchmarks.sensors DATA_FOLDER [--seeds 3] [--rows occupancy cmapss ...]

DATA_FOLDER holds `ucr`, `occupancy`, `basic-motions`, `cmapss` and `nlupp-banking`, with the files named
here. The logs and the intents are also scored with a peer from scikit-learn.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler
from sklearn.svm import LinearSVC

from gatewise import Classifier, Regressor
from gatewise.data.signal.tsfile import read_ts

UCR = ["GunPoint", "ArrowHead", "ItalyPowerDemand", "PickupGestureWiimoteZ"]
MOST_CYCLES_LEFT = 125


def archive(folder, name):
    return Classifier, *(folder / "ucr" / f"{name}_{part}.ts" for part in ("TRAIN", "TEST")), "accuracy", {}


def occupancy(folder):
    paths = [folder / "occupancy" / name for name in ("datatraining.txt", "datatest2.txt")]
    train, test = (np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(2, 8)) for path in paths)
    peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(train[:, :-1], train[:, -1])
    peers = {"logistic regression": peer.score(test[:, :-1], test[:, -1])}
    return partial(Classifier, target="Occupancy"), *paths, "accuracy", peers


def motions(folder, unidirectional):
    """The windows, shuffled and joined into one log. The trees see the same rows as the network may."""

    def log(part, seed):
        windows, table = read_ts(folder / "basic-motions" / f"BasicMotions_{part}.ts")
        order = np.random.default_rng(seed).permutation(len(windows))
        labels = np.repeat(table.columns[-1].to_numpy()[order], len(windows[0])).tolist()
        return pl.DataFrame(np.concatenate([windows[each] for each in order])).with_columns(
            label=pl.Series(labels)
        )

    def rolling(table):
        kinds = [(kind, size) for kind in ("mean", "std", "min", "max") for size in (5, 20, 50)]
        options = {"min_samples": 1, "center": not unidirectional}
        parts = [getattr(pl.exclude("label"), f"rolling_{kind}")(size, **options) for kind, size in kinds]
        return np.hstack([table.select(part).to_numpy() for part in [pl.exclude("label"), *parts]])

    train, test = log("TRAIN", 0), log("TEST", 1)
    trees = HistGradientBoostingClassifier(random_state=0).fit(rolling(train), train["label"])
    peers = {"boosted trees on rolling features": trees.score(rolling(test), test["label"])}
    return partial(Classifier, unidirectional=unidirectional), train, test, "accuracy", peers


def engines(folder):
    """Only the last row of each test engine has an answer."""
    names = ["unit", "cycle", *(f"reading {number}" for number in range(24))]
    train, test = (
        pl.DataFrame(np.loadtxt(folder / "cmapss" / f"{part}_FD001.txt"), names) for part in ("train", "test")
    )
    left = pl.col("cycle").max().over("unit") - pl.col("cycle")
    last = pl.Series(np.loadtxt(folder / "cmapss" / "RUL_FD001.txt")).gather(test["unit"].cast(int) - 1)
    train = train.with_columns(target=left.clip(0, MOST_CYCLES_LEFT))
    test = test.with_columns(target=pl.when(left == 0).then(last.clip(0, MOST_CYCLES_LEFT)))
    return partial(Regressor, id="unit", time="cycle"), train, test, "rmse", {}


def word_and_character_ngrams():
    return make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )


def intents(folder):
    train, test = (pl.read_ndjson(folder / "nlupp-banking" / f"{part}.jsonl") for part in ("train", "test"))
    matrix = MultiLabelBinarizer().fit(train["labels"].to_list()).transform
    peer = make_pipeline(word_and_character_ngrams(), OneVsRestClassifier(LinearSVC(C=10)))
    predicted = peer.fit(train["text"], matrix(train["labels"].to_list())).predict(test["text"])
    peers = {"linear SVMs": f1_score(matrix(test["labels"].to_list()), predicted, average="micro")}
    return Classifier, train, test, "micro_f1", peers


ROWS = {
    **{name: partial(archive, name=name) for name in UCR},
    "occupancy": occupancy,
    "motions": partial(motions, unidirectional=False),
    "motions-one-way": partial(motions, unidirectional=True),
    "cmapss": engines,
    "nlupp-banking": intents,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    for name in arguments.rows:
        estimator, train, test, score, peers = ROWS[name](arguments.folder)
        scores, seconds = [], []
        for seed in range(arguments.seeds):
            started = time.process_time()
            model = estimator(seed=seed).fit(train)
            seconds.append(time.process_time() - started)
            scores.append(model.evaluate(test)[score])
        others = "".join(f"; {peer} {value:.3f}" for peer, value in peers.items())
        shown = ", ".join(f"{value:.3f}" for value in scores)
        print(f"{name}: {score} {shown}; {np.median(seconds):.0f} s of CPU time{others}", flush=True)


if __name__ == "__main__":
    main()
