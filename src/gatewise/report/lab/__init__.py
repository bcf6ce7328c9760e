"""A page on which a student watches gradients and gates, in English and Arabic."""

import json

import torch

from gatewise.errors import InputError
from gatewise.report.lab.agreement import GRAMMARS, walkthrough
from gatewise.report.lab.gradients import gradient_curves
from gatewise.report.page import Page, asset


@torch.inference_mode(False)
@torch.enable_grad()
def lab(language: str = "en") -> Page:
    """Make a page on which a student watches gradients and gates at work.

    It holds English and Arabic, and opens in this `language`: "en" or "ar".

    Example:
        gatewise.lab("ar").save("lab.html")
    """
    if language not in GRAMMARS:
        raise InputError(f"the lab's languages are {' and '.join(GRAMMARS)}, not {language!r}")
    with torch.random.fork_rng(devices=[]):
        data = {
            "language": language,
            "words": {code: json.loads(asset(f"lab-{code}.json")) for code in GRAMMARS},
            "gradients": gradient_curves(),
            "agreement": {code: walkthrough(grammar) for code, grammar in GRAMMARS.items()},
        }
    return Page(
        "gatewise lab", data, ("lab.css", "lab-gradients.js", "lab-cells.js", "lab-steps.js", "lab.js")
    )
