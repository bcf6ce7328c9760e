"""What each score means, in words for someone who has not met it."""

from collections.abc import Mapping
from typing import Any

from gatewise.report.page import numbers

_SHARES = {
    "accuracy": "The share of right answers.",
    "macro_f1": "Precision and recall joined, with rare labels counting as much as any. 1 is perfect.",
    "micro_f1": "Precision and recall joined, over all labels given or missed. 1 is perfect.",
    "entity_f1": "Precision and recall of whole entities, joined. 1 is perfect.",
    "entity_precision": "The share of the entities found that are right.",
    "entity_recall": "The share of the true entities that were found.",
    "coverage_80": "The share of actual values inside the 80% interval. 0.8 is ideal.",
    "sequence_error": "The share of outputs that are not exactly right.",
}
_MEANINGS = _SHARES | {
    "rmse": "Root mean squared error, in the target's units. Large misses count most.",
    "mae": "Mean absolute error, in the target's units.",
    "r2": "The share of the variance explained. 1 is perfect, and the mean alone scores 0.",
    "smape": "The mean error, as a percentage of the size of forecast and actual value.",
    "mase": "Mean absolute scaled error. Below 1, it errs less than seasonal naive did on the history.",
    "wql": "Weighted quantile loss: the error of the whole fan, as a share of the actual values.",
    "perplexity": "Among how many tokens the model is in effect choosing at each step. 1 is perfect.",
    "nats_per_token": "The mean surprise at each token: the logarithm of the perplexity.",
    "bits_per_character": "The mean surprise at each character. 0 is perfect.",
    "token_error": "Edits needed for each token of the reference. 0 is perfect.",
    "bleu": "The overlap of short phrases with the reference, from 0 to 100.",
    "wer": "Word error rate: edits needed for each word of the transcript. 0 is perfect.",
    "cer": "Character error rate: edits needed for each character. 0 is perfect.",
}
_BASELINES = {"seasonal_naive_": "seasonal naive", "last_value_": "last value"}


def described(name: str) -> dict[str, Any]:
    return {"name": name, "meaning": _MEANINGS.get(name, ""), "isShare": name in _SHARES}


def score_tiles(scores: Mapping[str, float], validation: Mapping[str, float]) -> list[dict[str, Any]]:
    """Each of the model's own scores, beside those of its baselines, of each target and of validation."""

    def tile(name: str) -> dict[str, Any]:
        others = {label: scores.get(prefix + name) for prefix, label in _BASELINES.items()}
        for key, value in scores.items():
            if key.startswith("target_") and key.endswith(f"_{name}"):
                others[key.removeprefix("target_").removesuffix(f"_{name}")] = value
        others["in validation"] = validation.get(name)
        beside = [[label, numbers(value, 3)] for label, value in others.items() if value is not None]
        return described(name) | {"value": numbers(scores[name]), "beside": beside}

    return [tile(name) for name in scores if not name.startswith((*_BASELINES, "target_", "step_"))]
