"""From the network's scores to tags, and from tags to the tagger's scores."""

from collections.abc import Sequence

import numpy as np

from gatewise.data.batches import scoring_rows
from gatewise.data.ragged import Ragged
from gatewise.tasks.inference.runner import Runner
from gatewise.tasks.tag import spans
from gatewise.tasks.tag.features import TagExamples, TagSchema


def best_tags(network: Runner, examples: TagExamples, schema: TagSchema) -> tuple[list[str], np.ndarray]:
    """For each word, its tag in the best valid sequence, and the probability of that tag."""
    allowed = spans.allowed_transitions(schema["tags"], schema["scheme"]) if schema["scheme"] else None
    best, chances = np.zeros_like(examples.tags), np.zeros(len(examples.tags))

    def decode(rows: np.ndarray) -> None:
        scores, words = network("forward", examples.batch(rows)), examples.words.take(rows)
        paths = (
            scores.argmax(axis=2)
            if allowed is None
            else spans.best_valid_paths(scores, words.lengths, allowed)
        )
        places, chosen, scores = examples.words.places(rows), words.unpadded(paths), words.unpadded(scores)
        best[places] = chosen
        with np.errstate(over="ignore"):
            chances[places] = 1 / np.exp(scores - np.take_along_axis(scores, chosen[:, None], 1)).sum(1)

    network.map(decode, scoring_rows(examples))
    # Training aimed at smoothed probabilities, which never come near 1.
    smoothing = schema.get("smoothing", 0)
    chances = ((chances - smoothing / len(schema["tags"])) / (1 - smoothing)).clip(0, 1)
    return np.array(schema["tags"], object)[best].tolist(), chances


def tag_scores(
    actual: Sequence[str], predicted: Sequence[str], lengths: np.ndarray, scheme: str | None
) -> dict[str, float]:
    sides = [Ragged(np.array(tags, object), lengths) for tags in (actual, predicted)]
    scores = {"accuracy": float(np.mean(sides[0].values == sides[1].values))}
    if scheme:
        scores["entity_f1"] = spans.entity_f1(*(side.split() for side in sides))  # type: ignore[arg-type]
    return scores
