"""One HTML file that holds its data, its scripts and the chart library, and asks the network for nothing."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from plotly.offline import get_plotlyjs

from gatewise.outputs import StrPath, check_output, write_atomically

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


def asset(name: str) -> str:
    return files("gatewise.report").joinpath("assets", name).read_text(encoding="utf-8")


def numbers(values: Any, digits: int = 4) -> Any:
    """A number or nested lists for the page: a few significant digits, and None for what is not finite."""
    array = np.asarray(values, dtype=np.float64)
    if array.ndim:
        return [numbers(value, digits) for value in array]
    return float(f"{array:.{digits}g}") if np.isfinite(array) else None


@dataclass(frozen=True)
class Page:
    """What `inspect` and `lab` return: one HTML file that opens offline. A notebook shows it inline.

    `data` is all that it shows, under its `title`, and `assets` name the styles and scripts that draw it.
    `inputs` are the files that it was made from, which `save` does not replace.

    Example:
        page = gatewise.inspect(layer, x)
        page.save("report.html")
        print(page.data["findings"])
    """

    title: str
    data: dict[str, Any] = field(repr=False)
    assets: Sequence[str] = field(repr=False)
    inputs: Sequence[Path] = field(default=(), repr=False)

    @property
    def html(self) -> str:
        styles, scripts = (
            "\n".join(asset(name) for name in (f"page{suffix}", *self.assets) if name.endswith(suffix))
            for suffix in (".css", ".js")
        )
        # Without a "<", no text can end the script element or open a comment in it.
        data = json.dumps(self.data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
        return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<link rel="icon" href="data:,">
<title>{html.escape(self.title)}</title>
<style>{styles}</style>
</head>
<body>
<main><noscript>This page needs JavaScript to draw its charts.</noscript></main>
<script type="application/json" id="data">{data}</script>
<script>{get_plotlyjs()}</script>
<script>{scripts}</script>
</body>
</html>
"""

    def save(self, path: StrPath) -> None:
        """Write the page to `path`."""
        check_output(path, self.inputs)
        write_atomically(path, self.html.encode())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        return (
            f'<iframe title="{html.escape(self.title)}" sandbox="allow-scripts" '
            'style="width:100%;height:80vh;min-height:600px;border:0" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )
