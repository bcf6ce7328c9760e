"""Transcribing block by block on the streaming runtime, without torch."""

from typing import Any

import numpy as np

from gatewise.data.signal.audio import MELS, Framer
from gatewise.data.text.tokens import vocabulary_of
from gatewise.outputs import StrPath
from gatewise.runtime.model import Model
from gatewise.runtime.modelfile import ModelFile, interpreting
from gatewise.runtime.stream import ModelStream
from gatewise.tasks.transcribe.decoding import Decoder, Word
from gatewise.tasks.transcribe.features import SILENCE, SpeechSchema, check_schema, with_tail


class Listener:
    """Hears a sound as it arrives, and finds the same words as `Transcriber.predict` does in the whole.

    `Transcriber.listener` and `Listener.load` make one, from a model's causal `network`, its `schema` and the
    `mean_frame` of its training, for samples of this `rate`.

    Example:
        listener = Listener.load("model.safetensors", rate=16000)
        for block in microphone:
            for word in listener.hear(block):
                print(word.time, word.text)
    """

    #: The frames that do not fill a step yet.
    _waiting: np.ndarray

    def __init__(self, network: Model, schema: SpeechSchema, mean_frame: np.ndarray, rate: int) -> None:
        self._stream, self._vocabulary = ModelStream(network), vocabulary_of(schema["vocabulary"])
        self._schema, self._rate = schema, rate
        # Without a tail of silence, the network fills its last step with what it scales to zero.
        self._filler = np.full(MELS, SILENCE) if schema.get("tail") else mean_frame
        self._start()

    @classmethod
    def load(cls, path: StrPath, rate: int) -> "Listener":
        """A listener with the unidirectional model in the file at `path`, for samples of this `rate`.

        Example:
            listener = Listener.load("model.safetensors", rate=44100)
        """
        stored = ModelFile.read(path, "transcriber")
        network = Model.from_file(stored, path)
        with interpreting(path):
            schema, mean_frame = stored.config["schema"], stored.tensors["encoder.scaling.mean"]
            check_schema(schema)
            sizes = schema["stride"] * MELS, len(vocabulary_of(schema["vocabulary"]))
            channels = schema.get("cepstra", MELS) if schema.get("tail") else MELS
            if (*sizes, (channels,)) != (network.input_size, network.output_size, mean_frame.shape):
                raise ValueError("its schema and its network differ in size")
        return cls(network, schema, mean_frame, rate)

    def hear(self, samples: Any = (), last: bool = False) -> list[Word]:
        """The words that these further `samples` complete. It keeps none, so it can run for ever.

        `samples` is (time,) or (time, channels), of any length. With `last`, the sound ends after them, and
        the listener starts afresh.

        Example:
            words = listener.hear(block) + listener.hear(last=True)
        """
        frames, stride = (
            np.concatenate([self._waiting, self._framer.feed(samples, last)]),
            self._schema["stride"],
        )
        if last:
            added = with_tail(len(frames), self._schema.get("tail", 0), stride) - len(frames)
            frames = np.concatenate([frames, np.tile(self._filler, (added or -len(frames) % stride, 1))])
        steps = len(frames) // stride
        self._waiting, scores = frames[steps * stride :], np.zeros((0, len(self._vocabulary)))
        if steps:
            scores = self._stream.run(frames[: steps * stride].reshape(steps, 1, -1))[:, 0]
        words = self._decoder.feed(scores, last)
        if last:
            self._start()
        return words

    def feed(self, samples: Any) -> str:
        """Takes further `samples` as `hear` does, and returns the text so far.

        Example:
            print(listener.feed(block))
        """
        self._text += "".join(f"{word.text} " for word in self.hear(samples))
        return (self._text + self._decoder.unfinished.strip()).rstrip()

    def finish(self) -> str:
        """Ends the sound that `feed` was given, returns its whole text, and starts afresh.

        Example:
            text = listener.finish()
        """
        text = self._text
        return (text + " ".join(word.text for word in self.hear(last=True))).rstrip()

    def _start(self) -> None:
        self._stream.reset()
        self._framer = Framer(self._rate, self._schema["layout"]["rate"])
        self._decoder = Decoder(self._schema, self._vocabulary)
        self._waiting, self._text = np.zeros((0, MELS), np.float32), ""
