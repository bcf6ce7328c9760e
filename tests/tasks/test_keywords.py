"""A one-way transcriber that learnt from clips of one word, left running."""

import io
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from cli.running import status_of
from hypothesis import given, settings
from hypothesis import strategies as st
from tasks.samples import melody, untrained, write_sounds

import gatewise
from gatewise.data.ragged import Ragged
from gatewise.data.text.tokens import learn_vocabulary, vocabulary_of
from gatewise.tasks.transcribe.decoding import Decoder, transcript
from gatewise.tasks.transcribe.features import SpeechBatch, SpeechExamples, fewest_steps
from gatewise.tasks.transcribe.scenes import SceneMaker

RATE = 8000
#: Two of them begin alike, so a guess at the first note is wrong.
WORDS = {"نعم": "do re", "لا": "do mi", "stop": "mi re"}


def clip(word, seed=0):
    """Half a second, with the word's middle at 0.25 s."""
    return np.pad(melody(WORDS[word], seed=seed), 1200)


@pytest.fixture(scope="module")
def spotter():
    words = list(WORDS) * 12
    sounds = [(clip(word, seed), RATE) for seed, word in enumerate(words)]
    whistle = 0.2 * np.sin(2 * np.pi * 3000 * np.arange(5 * RATE) / RATE)
    model = untrained("transcriber", dropout=0.1, epochs=40)[0]
    return model.fit([*sounds, (whistle, RATE)], [*words, "_background_noise_"])


def stream_of(words):
    """A word every two seconds."""
    return np.concatenate([np.pad(clip(word, 99), (0, 12_000)) for word in words])


def test_words_in_a_stream_come_promptly_and_with_their_times(spotter):
    said = ["لا", "stop", "نعم", "نعم", "لا"] * 4
    listener, samples, heard = spotter.listener(RATE), stream_of(said), []
    for index, block in enumerate(samples.reshape(-1, 800), 1):
        for word in listener.hear(block):
            assert index / 10 - word.time < 0.7
            heard.append(word)
    assert [word.text for word in heard] == said
    assert not listener.hear(last=True)
    np.testing.assert_allclose([word.time for word in heard], 0.25 + 2 * np.arange(20), atol=0.1)
    (whole,) = spotter.predict([(samples, RATE)], word_times=True)
    assert [word[:2] for word in whole] == [word[:2] for word in heard]


def test_it_hears_nothing_in_silence_noise_and_its_background(spotter):
    hiss = np.random.default_rng(0).normal(size=20 * RATE)
    whistle = 0.2 * np.sin(2 * np.pi * 3000 * np.arange(RATE) / RATE)
    sounds = [0 * hiss, 0.001 * hiss, 0.03 * hiss, whistle]
    assert spotter.predict([(sound, RATE) for sound in sounds]) == [""] * 4
    assert sorted(spotter.schema["vocabulary"]["tokens"]) == sorted(WORDS)


def test_the_commands_give_a_line_for_each_word(spotter, tmp_path, capsys, monkeypatch):
    spotter.save(path := tmp_path / "model")
    samples = stream_of(["stop", "لا"])[:-13_200]
    table = write_sounds(tmp_path, [(0 * samples, RATE), (samples, RATE)])
    assert status_of("predict", path, table, "--word-times") == 0
    rows = pl.read_csv(io.StringIO(capsys.readouterr().out))
    assert rows.select("path", "prediction").rows() == [("sounds/1.wav", "stop"), ("sounds/1.wav", "لا")]

    def listen(content):
        monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(content), isatty=lambda: False))
        return status_of("listen", path, "--rate", RATE), capsys.readouterr()

    status, printed = listen((samples * 32768).astype("<i2").tobytes())
    lines = [line.split("\t") for line in printed.out.splitlines()]
    assert not status
    assert [(float(time), text) for time, text, _ in lines] == rows["time", "prediction"].rows()
    status, printed = listen((tmp_path / "sounds/1.wav").read_bytes())
    assert status == 1
    assert "--word-times" in printed.err


@pytest.mark.parametrize("unit", ["word", "char", "subword"])
def test_decoding_in_any_blocks_merges_repeats_and_drops_blanks(unit):
    vocabulary = vocabulary_of(learn_vocabulary(["ab ba نعم", "abba a"] * 9, unit, 275))
    tokens = [0, 0, 1, *vocabulary.encode(["ab ba ñ نعم abba"]).values.tolist()]

    @settings(max_examples=40)
    @given(st.lists(st.sampled_from(tokens), max_size=30), st.lists(st.integers(0, 30), max_size=5))
    def check(path, cuts):
        decoder, scores = Decoder({"stride": 3}, vocabulary), np.eye(len(vocabulary))[path]
        words = [word for block in np.split(scores, sorted(cuts)) for word in decoder.feed(block)]
        expected = vocabulary.decode(token for token, _ in groupby(path) if token > 1)
        assert transcript(words + decoder.feed(scores[:0], last=True)) == " ".join(expected.split())

    check()


@settings(max_examples=25)
@given(st.lists(st.text("ab", max_size=8), min_size=1, max_size=5), st.booleans(), st.sampled_from([0, 1.5]))
def test_the_windows_of_a_scene_always_have_room_for_its_tokens(texts, is_causal, strength):
    rng, vocabulary = (
        np.random.default_rng(len("".join(texts))),
        vocabulary_of(learn_vocabulary(["a b"], "char")),
    )
    tokens = vocabulary.encode(texts)
    frames = Ragged.of(
        [rng.normal(-12, 3, (3 * steps + 1, 40)) for steps in fewest_steps(tokens)], np.float32
    )
    maker = SceneMaker(SpeechExamples(frames, tokens, 3, 30), vocabulary, RATE, is_causal, strength)
    scenes = maker.scenes(np.arange(len(texts)), rng)
    assert sorted(" ".join(vocabulary.decode(scene.tokens) for scene in scenes).split()) == sorted(
        filter(None, texts)
    )
    for scene in scenes:
        left, previous = list(scene.tokens), None
        for is_open in scene.windows:
            previous = left.pop(0) if left and is_open and left[0] != previous else None
        assert not left
        assert np.isfinite(scene.frames).all()


def test_the_loss_is_that_of_the_paths_inside_the_windows(spotter):
    frames, windows = torch.randn(12, 1, 40) - 12, torch.tensor([[False], [True], [True], [False]])
    nothing = torch.zeros(4, 1, len(spotter.vocabulary), dtype=torch.bool)
    batch = SpeechBatch(frames, *map(torch.tensor, ([12], [2], [1])), windows, nothing)
    chances = spotter.network(batch)[0][:, 0].double().softmax(1)
    paths = torch.tensor([[0, 2, 0, 0], [0, 0, 2, 0], [0, 2, 2, 0]])
    expected = -chances[torch.arange(4), paths].prod(1).sum().log()
    assert spotter.network.loss(batch).total.item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_run_that_learns_nothing_says_so(caplog):
    sounds = [(clip("stop", seed), RATE) for seed in range(24)]
    gatewise.Transcriber(hidden_size=16, epochs=1, unidirectional=True).fit(sounds, ["yes", "no"] * 12)
    assert "no better than guessing: its word error rate on its training data" in caplog.text


def test_a_model_goes_on_with_a_new_word(spotter):
    words = ["stop", "go"] * 6
    sounds = [(clip(word) if word in WORDS else np.pad(melody("re do"), 1200), RATE) for word in words]
    model = untrained("transcriber", epochs=1, learning_rate=1e-6)[0].fit(sounds, words, start_from=spotter)
    assert model.vocabulary.tokens == [*spotter.vocabulary.tokens, "go"]
    assert model.predict([(clip(word), RATE) for word in WORDS]) == list(WORDS)
