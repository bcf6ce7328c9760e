"""Federated next-word prediction on Flower, with the keyboard model of Hard et al. (2018).

    pip install ".[tasks]" flwr==1.42.0
    python examples/federated.py FOLDER [--parts 4]

Each .txt file in the folder is one client's text, a sentence a line. Clients are local processes and
send only weights, over loopback. Of each text, the last tenth is for testing and the one before validates.
"""

import argparse
import os
import socket
import tempfile
import time
import unicodedata
from collections import Counter, defaultdict
from multiprocessing import get_context
from pathlib import Path

# Flower reads these when it is imported. With them, nothing leaves this machine.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", no_grpc_proxy="127.0.0.1")
os.environ.setdefault("FLWR_LOG_LEVEL", "ERROR")

import flwr
import numpy as np
import torch

import gatewise
from gatewise.data.io.files import read_text
from gatewise.errors import InputError
from gatewise.export.objects import write_object

START, UNKNOWN, FIRST_WORD = 0, 1, 2
EMBEDDING, HIDDEN, BATCH, LONGEST = 64, 192, 32, 64


def sentences_of(path):
    """Lower-case words without the punctuation around them. A long line is cut into several."""
    text = unicodedata.normalize("NFKC", read_text(path)).lower().replace("’", "'")
    marks = "".join(each for each in set(text) if unicodedata.category(each).startswith(("P", "Cf")))
    lines = ([word for part in line.split() if (word := part.strip(marks))] for line in text.split("\n"))
    return [line[at : at + LONGEST] for line in lines for at in range(0, len(line), LONGEST)]


def read_clients(folder, parts, most_words):
    """Each client's training sentences, all validation and test sentences, and the number of token ids."""
    clients, valid, test = [], [], []
    for path in sorted(path for path in folder.glob("*") if path.suffix.lower() == ".txt"):
        whole = sentences_of(path)
        if len(whole) < 10 * parts:
            raise InputError(f"{path} has {len(whole)} lines with words, and each client needs 10")
        for part in range(parts):
            own = whole[part * len(whole) // parts : (part + 1) * len(whole) // parts]
            tenth = len(own) // 10
            clients.append(own[: -2 * tenth])
            valid += own[-2 * tenth : -tenth]
            test += own[-tenth:]
    if len(clients) < 2:
        raise InputError(f"{folder} needs two .txt files or more, or one and --parts")
    counts = Counter(word for own in clients for line in own for word in line)
    ids = {word: index for index, (word, _) in enumerate(counts.most_common(most_words), FIRST_WORD)}
    if len(ids) < 3:
        raise InputError("three suggestions need at least three different words")

    def encoded(lines):
        return [[START, *(ids.get(word, UNKNOWN) for word in line)] for line in lines]

    return [encoded(own) for own in clients], encoded(valid), encoded(test), FIRST_WORD + len(ids)


class Keyboard(torch.nn.Module):
    """A CIFG with a projection, between an embedding and an output layer that share their matrix."""

    def __init__(self, vocabulary):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(vocabulary, EMBEDDING)
        self.cifg = gatewise.nn.Recurrent("cifg", EMBEDDING, HIDDEN, proj_size=EMBEDDING)
        self.head = torch.nn.Linear(EMBEDDING, vocabulary)
        self.head.weight = torch.nn.init.normal_(self.embedding.weight, std=0.1)
        self.optimiser = torch.optim.Adam(self.parameters(), 0.01, fused=True)

    def batches(self, lines):
        """The scores for each next word, and the word that came."""
        for at in range(0, len(lines), BATCH):
            rows = [torch.tensor(line) for line in lines[at : at + BATCH]]
            ids = torch.nn.utils.rnn.pad_sequence(rows, padding_value=START)
            real = ids[1:] != START
            output, _ = self.cifg(self.embedding(ids[:-1]), lengths=real.sum(0))
            yield self.head(output[real]), ids[1:][real]

    def train_epoch(self, lines):
        for scores, words in self.batches([lines[index] for index in torch.randperm(len(lines))]):
            self.optimiser.zero_grad()
            torch.nn.functional.cross_entropy(scores, words).backward()
            self.optimiser.step()

    @torch.no_grad()
    def recall(self, lines):
        return recall(self.batches(lines))

    def weights(self):
        return [parameter.detach().numpy().copy() for parameter in self.parameters()]

    def set_weights(self, arrays):
        for parameter, array in zip(self.parameters(), arrays, strict=True):
            parameter.data.copy_(torch.from_numpy(array))


def recall(batches):
    """The share of words that were suggested first, and among three. An unknown word is always missed."""
    hits = torch.cat(
        [scores[:, FIRST_WORD:].topk(3)[1] + FIRST_WORD == words[:, None] for scores, words in batches]
    )
    return hits[:, 0].float().mean().item(), hits.any(1).float().mean().item()


class Best:
    """The weights with the best top-3 recall on the validation sentences so far."""

    def __init__(self, name, model, valid):
        self.name, self.model, self.valid, self.score, self.weights = name, model, valid, -1, None

    def offer(self, number, weights, config=None):
        self.model.set_weights(weights)
        score = self.model.recall(self.valid)[1]
        print(f"{self.name} {number}: validation top-3 recall {score:.1%}", flush=True)
        if score > self.score:
            self.score, self.weights = score, weights

    def restored(self):
        self.model.set_weights(self.weights)
        return self.model


class Client(flwr.client.NumPyClient):
    def __init__(self, lines, vocabulary):
        self.lines, self.model = lines, Keyboard(vocabulary)

    def fit(self, parameters, config):
        self.model.set_weights(parameters)
        self.model.train_epoch(self.lines)
        return self.model.weights(), sum(len(line) - 1 for line in self.lines), {}


def run_client(address, lines, vocabulary):
    torch.set_num_threads(1)
    client = Client(lines, vocabulary).to_client()
    flwr.client.start_client(server_address=address, client=client, insecure=True)


def train_federated(clients, valid, vocabulary, rounds):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    best = Best("round", Keyboard(vocabulary), valid)

    class Averaging(flwr.server.strategy.FedAvg):
        def initialize_parameters(self, client_manager):
            # The server listens by now. A client that comes earlier would give up.
            for lines in clients:
                get_context("spawn").Process(
                    None, run_client, args=(address, lines, vocabulary), daemon=True
                ).start()
            if not client_manager.wait_for(len(clients), timeout=600):
                raise RuntimeError("not all clients have connected")
            return flwr.common.ndarrays_to_parameters(best.model.weights())

        def aggregate_fit(self, server_round, results, failures):
            if failures:
                raise RuntimeError(f"a client failed in round {server_round}: {failures[0]!r}")
            return super().aggregate_fit(server_round, results, failures)

    strategy = Averaging(fraction_evaluate=0, evaluate_fn=best.offer)
    flwr.server.start_server(
        server_address=address, config=flwr.server.ServerConfig(rounds), strategy=strategy
    )
    return best.restored()


def train_central(lines, valid, vocabulary, epochs):
    best = Best("central epoch", Keyboard(vocabulary), valid)
    for epoch in range(1, epochs + 1):
        best.model.train_epoch(lines)
        best.offer(epoch, best.model.weights())
    return best.restored()


def trigram_batches(train, test, vocabulary, discount=0.75):
    """Interpolated Kneser-Ney: a shorter context counts the different words that came before it."""

    def trigrams(line):
        return zip([START, *line], line, line[1:], strict=False)

    counts = defaultdict(Counter)
    for line in train:
        for *context, word in trigrams(line):
            for order in (2, 1, 0):
                seen = counts[tuple(context[2 - order :])]
                seen[word] += 1
                # Only one word can stand before the start, so there the plain counts serve.
                if seen[word] > 1 and not (order == 2 and context[1] == START):
                    break
    tables = {
        context: (np.array(list(seen)), np.array(list(seen.values()))) for context, seen in counts.items()
    }
    for line in test:
        scores = np.full((len(line) - 1, vocabulary), 1 / vocabulary)
        for row, (first, second, _) in zip(scores, trigrams(line), strict=True):
            for words, seen in filter(None, map(tables.get, [(), (second,), (first, second)])):
                row *= discount * len(words) / seen.sum()
                row[words] += (seen - discount) / seen.sum()
        yield torch.from_numpy(scores), torch.tensor(line[1:])


def streamed(model, test, precision):
    """The recall of the model run word by word, its bytes as an object file for ARM, and seconds a step."""
    stream = gatewise.Stream([model.embedding, model.cifg, model.head], precision=precision)
    seconds = []

    def batches():
        for line in test:
            stream.reset()
            scores = []
            for word in np.array(line[:-1])[:, None]:
                began = time.perf_counter()
                scores.append(stream.step(word))
                seconds.append(time.perf_counter() - began)
            yield torch.from_numpy(np.concatenate(scores)), torch.tensor(line[1:])

    with tempfile.TemporaryDirectory() as folder:
        write_object(
            stream.model, path := Path(folder, "keyboard.o"), "aarch64-linux-gnu", precision=precision
        )
        return recall(batches()), path.stat().st_size, np.median(seconds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", type=int, default=1, help="clients to cut each file into (default: 1)")
    parser.add_argument("--rounds", type=int, default=10, help="of one epoch on each client (default: 10)")
    parser.add_argument("--epochs", type=int, default=4, help="of central training (default: 4)")
    parser.add_argument("--words", type=int, default=2000, help="in the vocabulary (default: 2000)")
    arguments = parser.parse_args()
    if min(arguments.parts, arguments.rounds, arguments.epochs, arguments.words) < 1:
        parser.error("--parts, --rounds, --epochs and --words must be at least 1")
    try:
        clients, valid, test, vocabulary = read_clients(arguments.folder, arguments.parts, arguments.words)
    except InputError as error:
        parser.error(str(error))
    pooled = [line for own in clients for line in own]
    federated = train_federated(clients, valid, vocabulary, arguments.rounds)
    central = train_central(pooled, valid, vocabulary, arguments.epochs)

    def show(name, scores, rest=""):
        print(f"{name:<28}{scores[0]:>7.1%}{scores[1]:>7.1%}{rest}")

    words = [word for line in test for word in line[1:]]
    unknown = words.count(UNKNOWN) / len(words)
    print(f"\n{len(clients)} clients, {len(words):,} test words, {unknown:.1%} unknown")
    print(f"{'Recall':<28}{'top-1':>7}{'top-3':>7}")
    show("Kneser-Ney trigrams", recall(trigram_batches(pooled, test, vocabulary)))
    show("CIFG, central", central.recall(test))
    show("CIFG, federated", federated.recall(test))
    for precision in ("float32", "int8"):
        scores, size, seconds = streamed(federated, test, precision)
        show(f"  as a stream, {precision}", scores, f"{size / 1000:>7,.0f} kB{seconds * 1e6:>6.1f} µs a step")


if __name__ == "__main__":
    main()
