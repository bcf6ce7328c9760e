"""Transcribing block by block on the streaming runtime, without torch."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from gatewise.data.signal.audio import MELS, Framer, check_model_rate
from gatewise.data.text.tokens import END, UNKNOWN, Vocabulary, vocabulary_of
from gatewise.outputs import StrPath
from gatewise.runtime.model import Model
from gatewise.runtime.modelfile import ModelFile, interpreting
from gatewise.runtime.stream import ModelStream


def collapsed(best: Iterable[int], vocabulary: Vocabulary) -> str:
    """CTC's rule: repeats merge, and then blanks go."""
    return " ".join(
        vocabulary.decode(token for token, _ in groupby(best) if token not in (END, UNKNOWN)).split()
    )


class Listener:
    """listener = Listener.load("model.safetensors", rate=16000)

    `feed(samples)` returns the text so far. `finish()` returns all of it, the same as `Transcriber.predict`
    gives for the whole sound, and starts afresh.
    """

    def __init__(self, network: Model, schema: Mapping[str, Any], mean_frame: np.ndarray, rate: int) -> None:
        self._stream, self._vocabulary = ModelStream(network), vocabulary_of(schema["vocabulary"])
        self._stride, self._mean_frame = schema["stride"], mean_frame
        self._rates = rate, schema["layout"]["rate"]
        self._start()

    @classmethod
    def load(cls, path: StrPath, rate: int) -> "Listener":
        stored = ModelFile.read(path, "transcriber")
        network = Model.from_file(stored, path)
        with interpreting(path):
            schema, mean_frame = stored.config["schema"], stored.tensors["encoder.scaling.mean"]
            check_model_rate(schema["layout"]["rate"])
            sizes = schema["stride"] * MELS, len(vocabulary_of(schema["vocabulary"])), (MELS,)
            if sizes != (network.input_size, network.output_size, mean_frame.shape):
                raise ValueError("its schema and its network differ in size")
        return cls(network, schema, mean_frame, rate)

    def feed(self, samples: Any) -> str:
        """`samples` is (time,) or (time, channels), of any length."""
        return self._heard(self._framer.feed(samples))

    def finish(self) -> str:
        frames = self._framer.feed([], last=True)
        missing = -(len(self._waiting) + len(frames)) % self._stride
        text = self._heard(np.concatenate([frames, np.tile(self._mean_frame, (missing, 1))]))
        self._start()
        return text

    def _start(self) -> None:
        self._stream.reset()
        self._framer, self._waiting = Framer(*self._rates), np.zeros((0, MELS), np.float32)
        self._best, self._text = [END], ""

    def _heard(self, frames: np.ndarray) -> str:
        frames = np.concatenate([self._waiting, frames])
        steps = len(frames) // self._stride
        self._waiting = frames[steps * self._stride :]
        if steps:
            scores = self._stream.run(frames[: steps * self._stride].reshape(steps, 1, -1))
            known = len(self._best)
            self._best[-1:] = [
                token for token, _ in groupby([self._best[-1], *scores.argmax(2)[:, 0].tolist()])
            ]
            if len(self._best) > known:
                self._text = collapsed(self._best, self._vocabulary)
        return self._text
