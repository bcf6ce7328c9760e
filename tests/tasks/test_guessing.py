import numpy as np
import pytest
from tasks.reviews import reviews
from tasks.samples import sentences, untrained

from gatewise.tasks.guessing import commonest_answer

WARNING = "no better than guessing"


def test_chance_seldom_passes_for_skill_and_skill_passes():
    rng = np.random.default_rng(0)

    def passes(skill, count):
        actual, guessed = rng.integers(3, size=(2, count))
        return commonest_answer(
            actual, np.where(rng.random(count) < skill, actual, guessed), "abc"
        ).beats_guess

    assert sum(passes(0, 60) for _ in range(200)) <= 4
    assert all(passes(0.2, 1000) and passes(1, 4) for _ in range(50))


def test_finding_half_of_a_rare_answer_counts_despite_false_alarms():
    actual, predicted = np.zeros((2, 1000), int)
    actual[:40], predicted[20:70] = 1, 1
    assert commonest_answer(actual, predicted, "ab").beats_guess
    assert not commonest_answer(actual, 0 * predicted, "ab").beats_guess


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_a_tagger_says_when_its_tags_have_nothing_to_do_with_the_words(is_shuffled, caplog):
    tokens, tags = sentences(250)
    if is_shuffled:
        tags = [
            np.random.default_rng(row).choice(["A", "B"], len(own)).tolist() for row, own in enumerate(tags)
        ]
    untrained("tagger", epochs=2)[0].fit(tokens, tags)
    assert (WARNING in caplog.text) == is_shuffled


@pytest.mark.parametrize("is_shuffled", [True, False])
@pytest.mark.parametrize("name", ["text", "signals", "steps"])
def test_a_classifier_or_regressor_says_when_its_answers_are_shuffled(name, is_shuffled, caplog):
    model, data = untrained(name, epochs=6 if name == "steps" else 1, target=None)
    inputs, answers = (data[0].drop("flow"), data[0]["flow"]) if name == "steps" else data
    inputs, answers = reviews(300) if name == "text" else (inputs, answers)
    model.fit(inputs, np.random.default_rng(1).permutation(answers) if is_shuffled else answers)
    assert (WARNING in caplog.text) == is_shuffled
