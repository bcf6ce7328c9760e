"""Questions to ask of a page in the browser."""

import base64
from itertools import pairwise

import numpy as np


def left_edges(tab, selector):
    return tab.eval_on_selector_all(selector, "nodes => nodes.map(node => node.getBoundingClientRect().x)")


def tick_places(tab, chart):
    """The horizontal place of each label on a chart's x axis, by its text."""
    script = """nodes => nodes.map(node => {
        const anchor = {x: node.x.baseVal[0].value, y: node.y.baseVal[0].value};
        return [node.textContent, new DOMPoint(anchor.x, anchor.y).matrixTransform(node.getScreenCTM()).x];
    })"""
    return dict(tab.eval_on_selector_all(f"{chart} .xtick text", script))


def fits_the_screen(tab):
    return tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def boxes(tab, selector):
    return tab.eval_on_selector_all(
        selector, "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"
    )


def overlap(found):
    """Whether any two of these boxes, which stand in a line, print into each other."""
    ordered = sorted(found, key=lambda box: box["left"])
    return any(first["right"] > second["left"] + 0.5 for first, second in pairwise(ordered))


def has_focus(locator):
    return locator.evaluate("node => node === document.activeElement")


def advice(page):
    return " ".join(finding["advice"] for finding in page.data["findings"]).strip()


def decoded(heat_map):
    levels = np.frombuffer(base64.b64decode(heat_map["bytes"]), np.uint8).reshape(len(heat_map["units"]), -1)
    return heat_map["low"] + (heat_map["high"] - heat_map["low"]) * levels.T / 254
