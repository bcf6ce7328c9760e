"""A forecaster's further columns, each with the role that the user gave it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.table import columns
from gatewise.data.table.cells import factorised
from gatewise.data.table.numbers import NumberReader, numeric_columns
from gatewise.data.table.offsets import large_offset
from gatewise.data.table.spellings import matched, usual_spellings
from gatewise.data.table.table import Table, shown
from gatewise.errors import InputError

log = logging.getLogger("gatewise")

ROLES = ("static", "future", "past")
MAX_CATEGORIES = 100_000


def find_covariates(table: Table) -> list[dict[str, Any]]:
    """The `name` and `role` of each, and its `categories` unless it holds numbers."""
    found: dict[int, dict[str, Any]] = {}
    for role in ROLES:
        for column in columns.all_named(table, getattr(table.options, role)):
            name = table.names[column]
            if column in found:
                raise InputError(f"{name!r} cannot be both {found[column]['role']} and {role}")
            categories = None if numeric_columns(table, [column]) else _categories(table, column)
            letter_case = table.options.letter_case
            found[column] = {"name": name, "role": role, "categories": categories, "letter_case": letter_case}
    return list(found.values())


def with_new_categories(
    known: Sequence[dict[str, Any]], found: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The `known` covariates, whose categories keep their codes, and are followed by those newly `found`."""
    extended = []
    for old, new in zip(known, found, strict=True):
        if old["categories"] is not None and new["categories"] is not None:
            places = matched(
                pl.Series(new["categories"], dtype=pl.String),
                old["categories"],
                old.get("letter_case", "ignore"),
            )
            added = [name for name, place in zip(new["categories"], places, strict=True) if place is None]
            old = old | {"categories": old["categories"] + added}
        extended.append(old)
    return extended


def read_covariates(
    table: Table, covariates: Sequence[dict[str, Any]], read: NumberReader, groups: np.ndarray, is_new: bool
) -> Iterator[np.ndarray]:
    """Each one's value in each row. Categories count from 1; 0 is one that training did not have.

    Where they are new, each of numbers gains the `offset` that is taken off it.
    """
    for covariate in covariates:
        column = table.require(covariate["name"])
        if covariate["categories"] is None:
            own = read(column)
            if is_new:
                covariate["offset"] = large_offset(own)
            own -= covariate.get("offset", 0)
        else:
            own = _codes(table, column, covariate)
        if covariate["role"] == "static":
            constants = np.full(groups.max() + 1, np.nan)
            np.fmax.at(constants, groups, own)
            if (differs := own < constants[groups]).any():
                raise InputError(
                    f"{shown(table, int(differs.argmax()), column)} is not constant in its series; "
                    "give it as --future or --past"
                )
            own = constants[groups]
        yield own


def _categories(table: Table, column: int) -> list[str]:
    texts, codes = factorised(table.columns[column])
    if len(texts) > MAX_CATEGORIES:
        raise InputError(f"{table.names[column]!r} has more than the limit of {MAX_CATEGORIES:,} categories")
    order = np.argsort(-np.bincount(codes), kind="stable")
    names = texts.gather(order).str.strip_chars().to_list()

    def where(index: int) -> str:
        return table.where(int(np.argmax(codes == order[index])))

    usual = usual_spellings(names, table.options.letter_case, "value", where)
    return sorted({names[index] for index in usual} - {""}, key=lambda name: (name.casefold(), name))


def _codes(table: Table, column: int, covariate: Mapping[str, Any]) -> np.ndarray:
    texts, codes = factorised(table.columns[column])
    # A file without this field has its categories in small letters.
    found = matched(texts, covariate["categories"], covariate.get("letter_case", "ignore"))
    numbers = np.array([0 if index is None else index + 1 for index in found], np.float64)
    own = np.where((texts.str.strip_chars() == "").to_numpy(), np.nan, numbers)[codes]
    if (own == 0).any():
        log.warning("%s was not in the training data", shown(table, int((own == 0).argmax()), column))
    return own
