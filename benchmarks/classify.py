"""The text classifier's accuracy and time with default settings, its epoch and its speed of prediction.

    python benchmarks/classify.py DATA_FOLDER [--seeds 5] [--only accuracy|epoch|predict] [--sets sst2 ...]

DATA_FOLDER holds `sst2/{train,test}.tsv` and `arabic-restaurant-reviews/{train,test}.csv`.
"""

import argparse
import copy
import json
import math
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from gatewise.tasks.classify.estimator import Classifier
from gatewise.training.objective import Loss, as_tensors
from gatewise.training.trainer import Trainer

SUFFIXES = {"sst2": "tsv", "arabic-restaurant-reviews": "csv"}
EPOCH_ROUNDS = 5
PREDICTED_ROWS = 100_000


def command(*arguments):
    line = [sys.executable, "-m", "gatewise", *map(str, arguments)]
    return subprocess.run(line, check=True, capture_output=True, text=True).stdout


def report_accuracy(folder, name, seeds):
    """Times the whole training command, from the start of Python to the saved model."""
    train, test = (folder / name / f"{part}.{SUFFIXES[name]}" for part in ("train", "test"))
    accuracies, seconds = [], []
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model.safetensors")
        for seed in range(seeds):
            started = time.perf_counter()
            command("train", "classify", train, "-o", model, "--seed", seed)
            seconds.append(time.perf_counter() - started)
            accuracies.append(json.loads(command("evaluate", model, test, "--json"))["accuracy"])
            print(f"{name}, seed {seed}: accuracy {accuracies[-1]:.4f} in {seconds[-1]:.1f} s", flush=True)
    print(f"{name}: mean accuracy {np.mean(accuracies):.4f}, median time {np.median(seconds):.1f} s")


class PlainNetwork(torch.nn.Module):
    """`TextNetwork` as one would write it with torch's own layers."""

    def __init__(self, network):
        super().__init__()
        self.dropout = network.dropout
        self.embedding = torch.nn.EmbeddingBag(*network.embedding.weight.shape, mode="sum")
        sizes = network.recurrent.input_size, network.recurrent.hidden_size
        self.recurrent = torch.nn.LSTM(*sizes, bidirectional=True)
        self.trust, self.output = copy.deepcopy(network.trust), copy.deepcopy(network.output)
        self.load_state_dict(network.state_dict())

    def forward(self, batch):
        sizes = batch.bag_sizes
        sums = self.embedding(batch.features[batch.bags], sizes.cumsum(0) - sizes)
        vectors = functional.embedding(batch.words, sums / sizes.clamp(min=1).sqrt()[:, None])
        steps, texts, size = vectors.shape
        if self.training:
            vectors = vectors * functional.dropout(torch.ones(steps, texts, 1), 0.6 * self.dropout)
            kept = torch.rand(texts, 1) >= self.dropout
            vectors = vectors * functional.dropout(kept.float().expand(texts, size), 0.8 * self.dropout)
        inputs = torch.cat([vectors, batch.evidence.flatten(2)], dim=2)
        packed, _ = self.recurrent(pack_padded_sequence(inputs, batch.lengths, enforce_sorted=False))
        states, _ = pad_packed_sequence(packed)
        scale = batch.lengths[:, None].rsqrt()
        pooled = torch.cat([states.sum(0) * scale, states.max(0).values.relu()], dim=1)
        weighed = (self.trust(states)[..., None] * batch.evidence).sum((0, 2)) * scale
        return self.output(functional.dropout(pooled, 0.6 * self.dropout, self.training)) + weighed

    def loss(self, batch):
        return Loss(functional.cross_entropy(self(batch), batch.answers, reduction="sum"), len(batch.answers))


def report_epoch(folder):
    """Both sides build the same batches with our code, inside the timed epoch."""
    model = Classifier()
    objective = model._objective(folder / "sst2" / "train.tsv", None, None, np.random.default_rng(0))
    plain = replace(objective, network=PlainNetwork(objective.network))
    with torch.no_grad():
        batch = as_tensors(objective.training.batch(np.arange(64)))
        torch.testing.assert_close(objective.network.eval()(batch), plain.network.eval()(batch))
    objective.network.train()
    plain.network.train()
    trainer, rate = Trainer(objective, model.settings), model.settings.learning_rate
    adam = torch.optim.Adam(plain.network.parameters(), rate)

    def our_step(batch):
        trainer._step(batch, rate, math.inf, threading.Event())

    def plain_step(batch):
        loss = plain.loss(batch, slice(None))
        adam.zero_grad()
        (loss.total / loss.terms).backward()
        torch.nn.utils.clip_grad_norm_(plain.network.parameters(), 1.0)
        adam.step()

    def epoch_seconds(step, seed):
        started = time.perf_counter()
        for batch in objective.batches(np.random.default_rng(seed)):
            step(batch)
        return time.perf_counter() - started

    rounds = [
        (epoch_seconds(plain_step, seed), epoch_seconds(our_step, seed)) for seed in range(1 + EPOCH_ROUNDS)
    ]
    theirs, ours = (statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True))
    print(f"sst2 epoch: plain torch {theirs:.2f} s, gatewise {ours:.2f} s, {theirs / ours:.1f}x")


def report_prediction(folder):
    """From a list of texts to their labels. The contenders take turns, and each one's best round counts."""
    train = pl.read_csv(folder / "sst2" / "train.tsv", separator="\t", quote_char=None)
    texts = np.resize(train["text"].to_numpy(), PREDICTED_ROWS).tolist()
    words, characters = (
        TfidfVectorizer(ngram_range=(1, 2)),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5)),
    )
    models = {
        "gatewise": Classifier(epochs=1),
        "SVM on word n-grams": make_pipeline(clone(words), LinearSVC()),
        "SVM on word and character n-grams": make_pipeline(make_union(words, characters), LinearSVC()),
    }
    seconds = {name: [] for name in models}
    for model in models.values():
        model.fit(train["text"].to_list(), train["label"].to_list())
    for _ in range(2):
        for name, model in models.items():
            started = time.perf_counter()
            model.predict(texts)
            seconds[name].append(time.perf_counter() - started)
    print(
        f"{PREDICTED_ROWS:,} texts: " + ", ".join(f"{name} {min(own):.1f} s" for name, own in seconds.items())
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", choices=["accuracy", "epoch", "predict"])
    parser.add_argument("--sets", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    if arguments.only in (None, "accuracy"):
        for name in arguments.sets:
            report_accuracy(arguments.folder, name, arguments.seeds)
    if arguments.only in (None, "epoch"):
        report_epoch(arguments.folder)
    if arguments.only in (None, "predict"):
        report_prediction(arguments.folder)


if __name__ == "__main__":
    main()
