"""The classifier for small sets of sequences."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from tasks.samples import SMALL, trained, waves

import gatewise
from gatewise.tasks.classify.ridge import dual_fit, fit_ridge


def test_left_out_predictions_equal_those_of_scikit_learn_fitted_to_the_others(monkeypatch):
    monkeypatch.setattr("gatewise.tasks.classify.ridge._PENALTIES", [0.5])
    rng = np.random.default_rng(0)
    features, targets, weights = rng.normal(size=(12, 30)), rng.normal(size=(12, 2)), rng.uniform(0.2, 3, 12)
    left_out = dual_fit(features @ features.T, targets, weights)[2]
    for row, others in enumerate(~np.eye(12, dtype=bool)):
        ridge = Ridge(0.5).fit(features[others], targets[others], weights[others])
        np.testing.assert_allclose(left_out[row], ridge.predict(features[[row]])[0], atol=2e-3)


def test_the_group_of_features_that_tells_the_classes_apart_gets_the_weight():
    rng = np.random.default_rng(0)
    classes, features = np.arange(80) % 2, rng.normal(3, 2, (80, 3, 20)).astype(np.float32)
    features[:, 1] += 6 * classes[:, None]
    ridge = fit_ridge(features[:40], np.eye(2)[classes[:40]], np.ones(40))
    scores = features[40:].reshape(40, -1) @ ridge.weight.T + ridge.bias
    np.testing.assert_allclose(scores, np.eye(2)[classes[40:]], atol=0.3)


def test_the_statistics_are_those_of_a_plain_rnn():
    reservoir, x = trained("signals").network.reservoir, torch.randn(9, 1, 2)
    layer, plain = reservoir.layers[0], torch.nn.RNN(2, 16)
    plain.load_state_dict(dict(layer.state_dict(), bias_hh_l0=torch.zeros(16)), strict=False)
    z = (plain(x)[0][:, 0] @ layer.weight_mix_l0.T + layer.bias_mix_l0).detach()
    early, above = torch.cos(np.pi * (torch.arange(9)[:, None] + 0.5) / 9), (4 * z).clamp(0, 1)
    means = [own.mean(0) for own in (z.relu(), above, early * z.relu(), early * above)]
    found = reservoir.features(x, torch.tensor([9])).view(6, -1)[:, :64]
    torch.testing.assert_close(found, torch.stack([*means, z.amax(0), z.amin(0)]), atol=1e-3, rtol=1e-3)


def blips(count, seed):
    """A short burst anywhere in a long sequence, slow or fast."""
    rng = np.random.default_rng(seed)
    arrays, labels = 0.1 * rng.normal(size=(count, 200)), np.arange(count) % 2
    for array, label in zip(arrays, labels, strict=True):
        array[rng.integers(180) + np.arange(20)] += np.sin(np.arange(20) * (0.5 + label))
    return arrays, labels


def test_a_dozen_sequences_are_enough():
    model = gatewise.Classifier(epochs=1, **SMALL).fit(*blips(12, 0))
    assert model.score(*blips(60, 1)) == 1


@pytest.mark.parametrize("arrays", [[[1.0], [2.0]], [[3.0] * 9] * 4, [[0.0] * 3, [1.0] * 40] * 2], ids=len)
def test_degenerate_sets_give_probabilities(arrays):
    model = gatewise.Classifier(epochs=1, **SMALL).fit(arrays, np.arange(len(arrays)) % 2)
    np.testing.assert_allclose(model.predict_proba(arrays).sum(axis=1), 1)


def test_it_goes_on_with_a_new_label():
    arrays, labels = waves(10, seed=3)
    still = [np.full((9 + n, 2), [0.1 * n, 50]) for n in range(8)]
    model = gatewise.Classifier(epochs=2).fit(
        arrays + still[1:], labels + ["a"] * 7, start_from=trained("signals")
    )
    assert model.classes == ["apart", "together", "a"]
    assert model.predict(still[:1]) == ["a"]
    assert model.score(*waves(40, seed=1)) == 1
