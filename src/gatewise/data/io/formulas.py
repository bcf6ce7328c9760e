"""A spreadsheet runs a CSV cell that opens like a formula, unless an apostrophe comes first."""

import polars as pl

# A text that has such apostrophes already gains one more, so that reading takes off only ours.
_FORMULA = r"(?s)^'*\s*[=+\-@]."
_SIGNED_NUMBER = r"^'*\s*[+-] ?\p{Sc}?[.,٫]?\d[\d.,٫٬'’\p{Zs}]*([eE][+-]?\d+)? ?[%٪\p{Sc}]?\s*$"


def escaped(texts: pl.Series) -> pl.Series:
    is_formula = _is_formula(texts)
    return ("'" + texts).zip_with(is_formula, texts) if is_formula.any() else texts


def unescaped(texts: pl.Series) -> pl.Series:
    is_marked = texts.str.starts_with("'")
    return texts.str.slice(1).zip_with(is_marked & _is_formula(texts), texts) if is_marked.any() else texts


def _is_formula(texts: pl.Series) -> pl.Series:
    return texts.str.contains(_FORMULA) & ~texts.str.contains(_SIGNED_NUMBER)
