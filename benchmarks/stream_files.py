"""The published networks that the benchmarks stream: their wiring, their frames, and other runtimes."""

import os
import sys
import wave
from typing import NamedTuple

# Both send usage reports unless they are told not to before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("CI", "true")

import numpy as np
import onnxruntime
import torch

import gatewise

FRAMES = 1000


class Network(NamedTuple):
    """`frames` has time as a first axis in each input. `zeros` has the shape of each state."""

    path: object
    frames: dict
    state: dict | None = None
    zeros: dict | None = None
    constants: dict | None = None
    time_axis: dict | None = None

    @property
    def is_onnx(self):
        return self.path.suffix == ".onnx"

    def frame(self, step, batch=1):
        return {name: np.repeat(own[step], batch, 0) for name, own in self.frames.items()}

    def sequence(self):
        return {name: np.concatenate(own, self.time_axis[name]) for name, own in self.frames.items()}

    def roles(self):
        return {"example": self.frame(0)} | {
            name: getattr(self, name) for name in ("state", "constants", "time_axis")
        }

    def stream(self, **options):
        source = self.path if self.is_onnx else torch.jit.load(self.path)
        return gatewise.Stream(source, **self.roles(), **options)

    def fixed_inputs(self):
        zeros = {name: np.zeros(shape, np.float32) for name, shape in (self.zeros or {}).items()}
        return zeros | {name: np.array(value) for name, value in (self.constants or {}).items()}


def networks(folder):
    with wave.open(str(folder / "noisy-speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)

    def windows(size, hop):
        looped = np.resize(samples, size + hop * (FRAMES - 1))
        return np.lib.stride_tricks.sliding_window_view(looped, size)[::hop, None].copy()

    def spectra(size, hop):
        return np.fft.rfft(windows(size, hop) * np.hanning(size + 1)[:-1] ** 0.5).astype(np.complex64)

    def parts(spectrum, axis):
        return np.stack([spectrum.real, spectrum.imag], axis)

    def noise(*shape):
        return np.random.default_rng(0).standard_normal((FRAMES, 1, *shape), np.float32)

    def decibels(spectrum):
        return 10 * np.log10(np.abs(spectrum) ** 2 + 1e-10)

    wide, narrow = spectra(512, 256), spectra(320, 160)
    bands = decibels(wide[..., :256]).reshape(FRAMES, 1, 1, 1, 32, 8).mean(-1)
    low = wide[..., :96] / np.sqrt(np.abs(wide[..., :96]).mean(0))
    encoder = Network(
        folder / "dfn3_enc.onnx",
        {"feat_erb": (bands - bands.mean(0)) / 40, "feat_spec": parts(low, 2)[:, :, :, None]},
        time_axis={"feat_erb": 2, "feat_spec": 2},
    )
    encoded = dict(zip(("e0", "e1", "e2", "e3", "emb", "c0"), expected(encoder), strict=False))

    def decoder(name, inputs):
        axes = {own: 1 if own == "emb" else 2 for own in inputs}
        return Network(folder / name, {own: encoded[own] for own in inputs}, time_axis=axes)

    caches = {"conv_cache": (2, 1, 16, 16, 33), "tra_cache": (2, 3, 1, 1, 16), "inter_cache": (2, 1, 33, 16)}
    sizes = {"vad": (1, 24), "noise": (1, 48), "denoise": (1, 96)}
    magnitudes = np.abs(spectra(512, 128))[:, None]
    tokens = np.resize(np.int32([3, 1, 0, 4, 2, 0, 0, 1]), (FRAMES, 1, 1))
    listed = [
        Network(
            folder / "silero_vad.onnx",
            {"input": windows(576, 512)},
            {"state": "stateN"},
            {"state": (2, 1, 128)},
            {"sr": 16000},
        ),
        Network(
            folder / "gtcrn_simple.onnx",
            {"mix": parts(wide, -1)[:, :, :, None]},
            {name: f"{name}_out" for name in caches},
            caches,
        ),
        encoder,
        decoder("dfn3_erb_dec.onnx", ["emb", "e3", "e2", "e1", "e0"]),
        decoder("dfn3_df_dec.onnx", ["emb", "c0"]),
        Network(
            folder / "dtln_aec_128_1.onnx",
            {"input_3": magnitudes, "input_4": np.roll(magnitudes, 300, 0)},
            {"input_5": "Identity_1"},
            {"input_5": (1, 2, 128, 2)},
        ),
        Network(
            folder / "rnnoise_keras_step.onnx",
            {"x": noise(1, 42)},
            {name: f"Identity_{at}:0" for at, name in enumerate(sizes, 2)},
            sizes,
        ),
        Network(
            folder / "nsnet2-20ms-baseline.onnx",
            {"input": decibels(narrow)[:, None] / 10},
            time_axis={"input": 1},
        ),
        Network(folder / "keras_gru_seq.onnx", {"x": noise(1, 8)}, time_axis={"x": 1}),
        Network(folder / "keras_masked_lstm.onnx", {"x": tokens}, time_axis={"x": 1}),
        Network(folder / "silero_vad.jit", {"x": windows(512, 512)}, constants={"sr": 16000}),
        Network(folder / "unitree_g1.pt", {"x": noise(47)}),
    ]
    return {network.path.name: network for network in listed}


def session(path, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options)


def with_onnxruntime(network, feeds, threads=1):
    """A function from one call's inputs to its outputs, which feeds the states back."""
    running, feeds, pairs = session(network.path, threads), dict(feeds), network.state or {}
    names = [own.name for own in running.get_outputs() if own.name not in pairs.values()]
    wanted = names + list(pairs.values())

    def call(inputs):
        feeds.update(inputs)
        results = running.run(wanted, feeds)
        feeds.update(zip(pairs, results[len(names) :], strict=True))
        return results[: len(names)]

    return call


def with_openvino(network, feeds, threads=1):
    import openvino

    core, pairs = openvino.Core(), network.state or {}
    model = core.read_model(network.path)
    model.reshape({name: list(own.shape) for name, own in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(
        model, "CPU", settings | {"ENABLE_CPU_PINNING": False}
    ).create_infer_request()
    given = {name: request.get_tensor(name).data for name in feeds}
    for name, own in feeds.items():
        given[name][...] = own
    returned = [own for own in request.get_compiled_model().outputs if own.names.isdisjoint(pairs.values())]

    def call(inputs):
        for name, own in inputs.items():
            given[name][...] = own
        results = request.infer(share_outputs=True)
        for name, other in pairs.items():
            given[name][...] = results[other]
        return [results[own] for own in returned]

    return call


def with_tract(network, feeds, threads=1):
    import tract

    model, pairs = tract.onnx().load(str(network.path)), network.state or {}
    names = [model.input_name(at) for at in range(model.input_count())]
    outputs = [own.name for own in session(network.path).get_outputs()]
    for at, name in enumerate(names):
        kind = feeds[name].dtype
        model.set_input_fact(at, ",".join([*map(str, feeds[name].shape), f"{kind.kind}{8 * kind.itemsize}"]))
    for at in range(model.output_count()):
        model.set_output_fact(at, None)
    runnable, feeds = model.into_model().into_runnable(), dict(feeds)

    def call(inputs):
        feeds.update(inputs)
        results = dict(zip(outputs, runnable.run([feeds[name] for name in names]), strict=True))
        feeds.update({name: results.pop(other) for name, other in pairs.items()})
        return [own.to_numpy() for own in results.values()]

    return call


def with_torch(network, feeds=None, threads=1):
    module = torch.jit.load(network.path).eval()
    constants = (network.constants or {}).values()

    @torch.no_grad()
    def call(inputs):
        return [module(*map(torch.from_numpy, inputs.values()), *constants).numpy()]

    return call


def peers(network, feeds, threads=1):
    """Those that can run the file."""
    runtimes = {"ONNX Runtime": with_onnxruntime, "OpenVINO": with_openvino, "tract": with_tract}
    found = {}
    for name, make in runtimes.items() if network.is_onnx else [("TorchScript", with_torch)]:
        try:
            make(network, feeds, threads)({} if network.is_onnx else network.frame(0))
        except Exception as error:  # each runtime has its own kinds
            print(
                f"{network.path.name}: {name} cannot run it: {' '.join(str(error).split())[:150]}",
                file=sys.stderr,
            )
        else:
            found[name] = make(network, feeds, threads)
    return found


def expected(network):
    """The source's own outputs, each with time as a first axis."""
    call = (with_onnxruntime if network.is_onnx else with_torch)(network, network.fixed_inputs())
    if network.time_axis is None:
        return [np.stack(own) for own in zip(*(call(network.frame(t)) for t in range(FRAMES)), strict=True)]
    # An output without time is that of the last frame.
    return [
        np.stack(np.split(own, FRAMES, own.shape.index(FRAMES))) if FRAMES in own.shape else own[None]
        for own in call(network.sequence())
    ]
