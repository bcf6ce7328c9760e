"""How a network for texts is trained."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from gatewise.data.splitting import hold_out
from gatewise.tasks.settings import Settings
from gatewise.tasks.text.features import TextExamples
from gatewise.training.objective import Loss, Objective, as_tensors, epochs_for

SettingsT = TypeVar("SettingsT", bound=Settings)

# With several labels, most are rare, and texts are spared for validation only if there are this many.
_FEWEST_MULTILABEL_HELD_OUT = 500


@dataclass
class TextObjective(Objective):
    #: Held-out texts, with the classes and weights to count them by.
    uncounted: TextExamples | None = None
    #: What is fitted once the network is trained.
    afterwards: Callable[[], None] | None = None

    def loss(self, batch: np.ndarray, share: slice) -> Loss | None:
        return self.network.loss(as_tensors(self.training.batch(batch, share))) if len(batch[share]) else None

    def finish(self) -> None:
        """Validation is over, so the held-out texts can add to the evidence."""
        if self.uncounted is not None:
            # Their last scores must not see that.
            lexicon = self.uncounted.lexicon
            self.validation = replace(self.validation, lexicon=replace(lexicon, counts=lexicon.counts.copy()))
            count(self.uncounted)
        if self.afterwards is not None:
            self.afterwards()


def count(examples: TextExamples) -> None:
    examples.lexicon.count(examples.texts, examples.counted, examples.counted_weights)  # type: ignore[arg-type]


def split_texts(
    examples: TextExamples, texts: list[str], is_multilabel: bool, rng: np.random.Generator | None
) -> tuple[TextExamples, TextExamples]:
    """Those to train on, which the lexicon then has counted, and those held out. Without `rng`, none are.

    A text that an earlier model's lexicon has counted is neither counted again nor held out.
    """
    classes, lexicon = examples.counted, examples.lexicon
    assert classes is not None
    is_new = np.ones(len(texts), bool)
    if lexicon.counts.any():
        is_new = ~lexicon.has_counted(examples.texts, classes)
    held = np.zeros(len(texts), bool)
    if rng is not None and is_new.any():
        groups = (texts[row] for row in np.flatnonzero(is_new))
        if is_multilabel:
            held[is_new] = hold_out(groups, None, rng, _FEWEST_MULTILABEL_HELD_OUT)
        else:
            held[is_new] = hold_out(groups, None if lexicon.is_multilabel else classes[is_new], rng)
    count(examples.take(np.flatnonzero(is_new & ~held)))
    return examples.take(np.flatnonzero(~held)), examples.take(np.flatnonzero(held))


def suited_settings(
    settings: SettingsT, examples: TextExamples, is_multilabel: bool, is_validated: bool
) -> SettingsT:
    texts = examples.texts
    # Words that are each seen hundreds of times cannot serve to memorise single texts.
    uses_per_word = max(1, len(texts.tokens.values)) / max(1, len(texts.pieces))
    # A batch is left out of its own evidence, so it must be a small part of the data.
    batch_size = settings.batch_size or min(64, max(1, len(texts) // (48 if is_multilabel else 32)))
    return settings.filled(
        hidden_size=64,
        dropout=round((0.6 if is_multilabel else 0.5) * min(1.0, 50 / uses_per_word), 2),
        batch_size=batch_size,
        # With too few texts to validate on, more epochs would only memorise them.
        epochs=epochs_for(1200, len(texts), batch_size, 8, 16)
        if is_multilabel
        else 30
        if is_validated
        else 3,
    )
