"""Span tags (BIO, IOB1, BIOES, BILOU, BMES): which may follow which, the best valid sequence, entity F1."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

_SPAN_TAG = re.compile(r"([BIESLUMW])(?:[-_](.+))?")
_SAME_AS = {"L": "E", "U": "S", "M": "I", "W": "S"}


@lru_cache(maxsize=4096)
def _parts(tag: str) -> tuple[str, str]:
    """B, I, E, S or O, and the entity's type."""
    match = _SPAN_TAG.fullmatch(tag)
    return (_SAME_AS.get(match[1], match[1]), match[2] or "") if match else ("O", "")


def find_scheme(sentences: Sequence[Sequence[str]]) -> str | None:
    """None unless these are span tags."""
    tags = {tag for sentence in sentences for tag in sentence} - {"O"}
    marks = {_parts(tag)[0] for tag in tags}
    if "O" in marks or not marks & {"B", "I"}:
        return None
    # Letters such as B and M, or S, M and L, may be plain classes.
    if any(tag[0] in "MW" for tag in tags) and not (marks >= {"B", "E"}):
        return None
    if "E" in marks:
        return "BIOES" if "B" in marks else "IOE"
    openers = [_parts(sentence[start])[0] for sentence in sentences for start, _, _ in entities(sentence)]
    return "IOB1" if 2 * openers.count("I") > len(openers) else "BIO"


def allowed_transitions(tags: Sequence[str], scheme: str) -> np.ndarray:
    """(previous, next) booleans. A last row and column stand for the sentence's two ends."""

    def may_follow(previous: tuple[str, str], following: tuple[str, str]) -> bool:
        can_continue = previous[0] in "BI" and previous[1] == following[1]
        if scheme == "BIOES" and previous[0] in "BI":
            return can_continue and following[0] in "IE"
        return can_continue or following[0] not in {"IOB1": "B", "IOE": ""}.get(scheme, "IE")

    parts = [*map(_parts, tags), ("O", "")]
    return np.array([[may_follow(previous, following) for following in parts] for previous in parts])


def best_valid_paths(scores: np.ndarray, lengths: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Viterbi: from scores (steps, rows, tags), the best allowed sequences, (steps, rows)."""
    costs = np.where(allowed, 0, -np.inf).astype(scores.dtype)
    paths = scores.argmax(axis=2)
    # Mostly the best tag at each step is valid already.
    edged = np.where(np.arange(len(paths))[:, None] < lengths, paths, -1)
    edged = np.pad(edged, ((1, 1), (0, 0)), constant_values=-1)
    (rows,) = np.nonzero(~allowed[edged[:-1], edged[1:]].all(axis=0))
    scores, lengths = scores[:, rows], lengths[rows]
    totals, origins = scores[0] + costs[-1, :-1], []
    for step in range(1, lengths.max(initial=0)):
        candidates = totals[:, :, None] + costs[:-1, :-1]
        is_open = (step < lengths)[:, None]
        origins.append(np.where(is_open, candidates.argmax(axis=1), np.arange(totals.shape[1])))
        totals = np.where(is_open, candidates.max(axis=1) + scores[step], totals)
    paths[len(origins), rows] = (totals + costs[:-1, -1]).argmax(axis=1)
    for step in reversed(range(len(origins))):
        paths[step, rows] = origins[step][np.arange(len(rows)), paths[step + 1, rows]]
    return paths


def entities(tags: Iterable[str]) -> list[tuple[int, int, str]]:
    """Each entity's start, end and type. As in CoNLL's own scoring, a stray I opens an entity."""
    found: list[tuple[int, int, str]] = []
    previous = ("O", "")
    for place, (mark, kind) in enumerate(map(_parts, tags)):
        if mark in "IE" and previous[0] in "BI" and previous[1] == kind:
            found[-1] = (found[-1][0], place + 1, kind)
        elif mark != "O":
            found.append((place, place + 1, kind))
        previous = (mark, kind)
    return found


def entity_f1(truth: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]) -> float:
    """Over all types. An entity is right only if its type and both its ends are."""
    real, found = (
        {(row, *entity) for row, tags in enumerate(side) for entity in entities(tags)}
        for side in (truth, predicted)
    )
    return 2 * len(real & found) / max(1, len(real) + len(found))
