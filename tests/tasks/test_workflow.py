"""Going on from a trained model, callbacks, and scikit-learn's tools."""

import copy

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from tasks.samples import RECIPES, SMALL, sentences, spellings, story, trained, untrained

import gatewise
from gatewise.errors import InputError

STILL = {"epochs": 1, "learning_rate": 1e-12}


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_that_starts_from_a_model_starts_with_its_weights(name):
    earlier, (model, data) = trained(name), untrained(name, hidden_size=None, **STILL)
    before = copy.deepcopy(earlier.network.state_dict())
    found = dict(model.fit(*data, start_from=earlier).network.named_parameters())
    for key, weight in earlier.network.named_parameters():
        if key.startswith("reservoir.readout"):
            # It is fitted in closed form, whatever the learning rate.
            continue
        torch.testing.assert_close(found[key][tuple(map(slice, weight.shape))], weight)
    torch.testing.assert_close(earlier.network.state_dict(), before, rtol=0, atol=0)


def test_a_tagger_learns_new_words_and_tags_and_knows_its_old_ones(tmp_path):
    trained("tagger").save(tmp_path / "earlier")
    words, tags = sentences(40, seed=2)
    words, tags = words + [["we", "joined", "شركة"]] * 20, tags + [["O", "O", "B-COMPANY"]] * 20
    model = untrained("tagger", epochs=4)[0].fit(words, tags, start_from=tmp_path / "earlier")
    assert model.tags == [*trained("tagger").tags, "B-COMPANY"]
    assert model.predict(words[-1:]) == tags[-1:]
    assert model.score(*sentences(50, seed=5)) > 0.95


def test_a_language_model_learns_new_words():
    lines = story(100) + ["the cow says moo"] * 100
    model = untrained("words")[0].fit(lines, start_from=trained("words"))
    assert model.vocabulary.tokens == [*trained("words").vocabulary.tokens, "cow", "moo"]
    assert model.predict(["the cow says", "the dog says"]) == ["moo", "woof"]


def test_what_cannot_go_on_from_a_model_is_refused():
    with pytest.raises(InputError, match="a Tagger cannot start from a Seq2Seq"):
        gatewise.Tagger().fit(*sentences(9), start_from=trained("seq2seq"))
    with pytest.raises(InputError, match="is not trained"):
        gatewise.Tagger().fit(*sentences(9), start_from=gatewise.Tagger())
    with pytest.raises(InputError, match="hidden_size cannot become 8: the model to start from has 16"):
        gatewise.Seq2Seq(hidden_size=8).fit(*spellings(9), start_from=trained("seq2seq"))
    with pytest.raises(InputError, match="are 2 features; the model to start from reads texts"):
        gatewise.Seq2Seq().fit(np.eye(2), ["a", "b"], start_from=trained("seq2seq"))


def test_a_callback_sees_each_epoch_and_stops_training_only_with_true():
    model, seen = untrained("words", epochs=4)[0], []
    model.fit(story(30), callback=lambda epoch: seen.append(epoch) or 17)
    assert (seen, model.history.stop) == (model.history.epochs, "epochs")
    model.fit(story(30), callback=lambda epoch: epoch.number == 2)
    assert (model.history.epochs, model.history.stop) == (seen[:2], "callback")


@pytest.mark.parametrize("name", RECIPES)
def test_a_clone_has_the_options_and_nothing_learnt(name):
    model = trained(name)
    twin = clone(model)
    assert twin.get_params() == model.get_params()
    assert twin.get_params().keys() == vars(model.settings).keys()
    check_is_fitted(model)
    with pytest.raises(NotFittedError):
        check_is_fitted(twin)


class Named(gatewise.LanguageModel):
    def __init__(self, name="", **options):
        super().__init__(**options)
        self.name = name


def test_options_are_set_checked_and_shown():
    model = clone(Named("first", **SMALL)).set_params(epochs=np.int64(1), hidden_size=None, name="second")
    assert (repr(model), model.get_params()["name"]) == ("Named(epochs=1)", "second")
    with pytest.raises(InputError, match="no option 'horizon'"):
        model.set_params(horizon=3)
    assert len(model.set_params(**SMALL).fit(story(9)).history.epochs) == 1
