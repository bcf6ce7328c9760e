"""What precision="int8" changes in trained language models. Prints Markdown tables.

python -m benchmarks.stream_int8 --language-model lm.safetensors test.txt
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import gatewise
from benchmarks.speed.timing import table
from gatewise.data.text.corpus import encode_corpus, read_corpus

PRECISIONS = ("float32", "int8")
BLOCK = 1000


def language_model_row(path, text):
    tokens = encode_corpus(read_corpus(text, None), gatewise.load(path).vocabulary).astype(np.int64)
    losses, choices = [], []
    for precision in PRECISIONS:
        stream, total, chosen = gatewise.Stream(path, precision=precision), 0.0, []
        for start in range(0, len(tokens) - 1, BLOCK):
            block = tokens[start : start + BLOCK + 1]
            scores = torch.from_numpy(stream.run(block[:-1, None])[:, 0])
            total += torch.nn.functional.cross_entropy(
                scores, torch.from_numpy(block[1:]), reduction="sum"
            ).item()
            chosen.append(scores.argmax(1))
        losses.append(f"{np.exp(total / (len(tokens) - 1)):.4f}")
        choices.append(torch.cat(chosen))
    return Path(path).name, f"{len(tokens) - 1:,}", *losses, f"{torch.ne(*choices).float().mean():.2%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.stream_int8")
    parser.add_argument(
        "--language-model", nargs=2, action="append", required=True, metavar=("MODEL", "TEXT")
    )
    arguments = parser.parse_args()
    header = ["Model", "Tokens", "Perplexity, float32", "int8", "Other likeliest token"]
    table(header, (language_model_row(*pair) for pair in arguments.language_model))
