"""Which spellings of a label, a category or an id name the same thing."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from gatewise.data.table.cells import cell_text
from gatewise.data.table.table import listing
from gatewise.errors import InputError

log = logging.getLogger("gatewise")

_WHOLE_NUMBER = re.compile(r"([+-]?\d+)(\.0*|,00?)?([eE]\+0+)?")
_LETTERS = re.compile(r"[^\W\d_]+")
_SHORT_WORDS = {"no", "ok"}


def spelling_key(name: Any) -> str:
    """The same for spellings that differ only in spacing, digit script, a full stop or `.0`."""
    text = cell_text(name)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = "".join(str(unicodedata.decimal(c, c)) for c in text if unicodedata.category(c) != "Cf")
    key = " ".join(text.split())
    whole = _WHOLE_NUMBER.fullmatch(key)
    return whole[1] if whole else re.sub(r"(?<=\w\w)\.$", "", key)


def has_usual_case(key: str) -> bool:
    """Whether each of its words is in small letters, in capitals, or capitalised."""
    return all(word in (word.lower(), word.upper(), word.capitalize()) for word in _LETTERS.findall(key))


def are_one_word(keys: Collection[str]) -> bool:
    """For keys that differ only in letter case. A word means the same in any case; a code need not."""
    if not all(map(has_usual_case, keys)):
        return False
    places = zip(*map(_LETTERS.findall, keys), strict=False)
    return any(len(set(own)) > 1 and (len(own[0]) > 2 or own[0].lower() in _SHORT_WORDS) for own in places)


def alike_in_case(keys: Iterable[str]) -> list[list[str]]:
    """The groups of keys that differ only in letter case."""
    groups = defaultdict(list)
    for key in dict.fromkeys(keys):
        groups[key.casefold()].append(key)
    return [group for group in groups.values() if len(group) > 1]


def usual_spellings(
    names: Sequence[Any], letter_case: str | None, role: str, where: Callable[[int], str]
) -> list[int]:
    """For distinct names, the commonest first: the index of the spelling that stands for each."""
    keys = [spelling_key(name) for name in names]
    merged: dict[str, str] = {}
    for group in alike_in_case(keys) if letter_case != "keep" else ():
        if letter_case is None and not are_one_word(group):
            raise InputError(
                f"{where(keys.index(group[1]))}: the {role}s {listing(group)} differ only in letter case; "
                "give --letter-case keep if they are different ones, or --letter-case ignore if not"
            )
        merged |= dict.fromkeys(group, group[0])
    firsts: dict[str, int] = {}
    usual = [firsts.setdefault(merged.get(key, key), index) for index, key in enumerate(keys)]
    if others := [index for index, own in enumerate(usual) if own != index]:
        pairs = ", ".join(
            f"{listing([names[each]])} as {listing([names[usual[each]]])}" for each in others[:4]
        )
        more = f" and {len(others) - 4} more" * (len(others) > 4)
        log.warning("%s: reading the %s %s%s", where(others[0]), role, pairs, more)
    return usual


def matched(names: Iterable[Any], known: Sequence[Any], letter_case: str | None) -> list[int | None]:
    """For each name, the index of the known one that it spells, if there is one."""
    exact = {spelling_key(name): index for index, name in enumerate(known)}
    folded = defaultdict(list)
    for key in exact:
        folded[key.casefold()].append(key)

    def match(key: str) -> int | None:
        alike = folded.get(key.casefold(), [])
        if key in exact or len(alike) != 1 or letter_case == "keep":
            return exact.get(key)
        return exact[alike[0]] if letter_case == "ignore" or are_one_word([key, *alike]) else None

    return [match(spelling_key(name)) for name in names]
