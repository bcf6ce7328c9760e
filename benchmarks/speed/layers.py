"""The stock layers against torch, JAX, ONNX Runtime and OpenVINO."""

from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from benchmarks.speed import peers
from benchmarks.speed.peak import peak_flops
from benchmarks.speed.timing import check, on_each_thread_count, race, table
from gatewise import nn


class Shape(NamedTuple):
    batch: int
    steps: int
    input: int
    hidden: int
    stacked: bool = False  # two bidirectional layers

    def __str__(self):
        return ", ".join(map(str, self[:4])) + " (2 x 2)" * self.stacked


SHAPES = [
    Shape(1, 200, 40, 64),
    Shape(16, 20, 32, 64),
    Shape(32, 100, 64, 64),
    Shape(8, 1000, 1, 32),
    Shape(64, 100, 128, 128),
    Shape(32, 100, 256, 256),
    Shape(20, 35, 650, 650),
    Shape(64, 50, 512, 1024),
    Shape(32, 40, 100, 150, stacked=True),
]


def random_shapes(seed, count=6):
    """Sizes drawn log-uniformly."""
    random = np.random.default_rng(seed)
    ranges = np.log([(1, 128), (10, 400), (1, 512), (16, 768)])
    return [
        Shape(*np.exp(random.uniform(*ranges.T)).round().astype(int).tolist(), bool(random.random() < 0.25))
        for _ in range(count)
    ]


class Row(NamedTuple):
    kind: str
    shape: Shape
    ragged: bool
    training: bool
    seconds: dict
    flops: float
    peak: float

    def ratio(self, name):
        return self.seconds[name] / self.seconds["gatewise"]

    def share(self):
        return self.flops / self.seconds["gatewise"] / self.peak

    @property
    def fastest(self):
        return min(self.seconds.keys() - {"gatewise"}, key=self.seconds.get)


def _torch_call(layer, x, gradient, training):
    """A call that returns the output, then in training the gradients of the input and the parameters."""
    packed = isinstance(x, PackedSequence)
    leaves = [x.data if packed else x, *layer.parameters()]

    def run():
        with torch.set_grad_enabled(training):
            output = layer(x)[0].data if packed else layer(x)[0]
        return [output, *torch.autograd.grad(output, leaves, gradient)] if training else [output]

    return run


def measure(kind, shape, ragged, training):
    torch.manual_seed(0)
    options = {"num_layers": 2, "bidirectional": True} if shape.stacked else {}
    theirs, ours = (
        getattr(library, kind)(shape.input, shape.hidden, **options) for library in (torch.nn, nn)
    )
    ours.load_state_dict(theirs.state_dict())
    lengths = torch.randint(
        max(1, shape.steps // 4) if ragged else shape.steps, shape.steps + 1, (shape.batch,)
    )
    # No contender is given steps that no row reaches.
    running = (torch.arange(lengths.max())[:, None] < lengths)[..., None]
    x = (torch.randn(len(running), shape.batch, shape.input) * running).requires_grad_()
    gradient = torch.randn(len(running), shape.batch, shape.hidden * (1 + shape.stacked)) * running
    padding_is_harmless = not (ragged and shape.stacked)

    calls = [_torch_call(theirs, x, gradient, training)] if padding_is_harmless else []
    if ragged:
        packed, packed_gradient = (
            pack_padded_sequence(t.detach(), lengths, enforce_sorted=False) for t in (x, gradient)
        )
        packed.data.requires_grad_()
        calls.append(_torch_call(theirs, packed, packed_gradient.data, training))
    own = _torch_call(ours, *((packed, packed_gradient.data) if ragged else (x, gradient)), training)
    contenders = {
        "gatewise": [own],
        "torch": [setting for call in calls for setting in on_each_thread_count(call)],
    }
    arrays = x.detach().numpy(), lengths.numpy()
    if training:
        contenders["JAX"] = peers.jax_training(theirs, *arrays, gradient.numpy())
    else:
        choices = [None] * padding_is_harmless + [arrays[1]] * ragged
        models = [peers.onnx_model(theirs, arrays[0], choice) for choice in choices]
        contenders["ONNX Runtime"] = [run for model in models for run in peers.onnxruntime_inference(*model)]
        contenders["OpenVINO"] = [run for model in models for run in peers.openvino_inference(*model)]

    def comparable(results):
        results = [torch.as_tensor(np.array(r)) if not torch.is_tensor(r) else r.detach() for r in results]
        for index, value in enumerate(results[:2]):
            padded = pad_packed_sequence(packed._replace(data=value))[0] if value.dim() == 2 else value
            results[index] = padded * running
        return results

    expected = comparable(calls[-1]())
    for name, settings in contenders.items():
        for run in settings:
            check(name, comparable(run()), expected)
    matrices = sum(weight.numel() for weight in theirs.parameters() if weight.dim() == 2)
    flops = 2 * matrices * int(lengths.sum()) * (3 if training else 1)
    return Row(kind, shape, ragged, training, race(contenders), flops, peak_flops(torch.get_num_threads()))


def _cell(row):
    ratios = f"{row.ratio('torch'):.1f}", f"{row.ratio(row.fastest):.1f} {row.fastest}"
    return f"{row.seconds['gatewise'] * 1e3:.3g}", *ratios, f"{row.share():.0%}"


def _means(rows):
    """Over torch and over the fastest peer, in training and then in inference, each with its range."""
    for training, against_torch in product((True, False), repeat=2):
        ratios = [
            row.ratio("torch" if against_torch else row.fastest) for row in rows if row.training == training
        ]
        yield f"{geometric_mean(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"


def report(rows):
    kinds = {
        kind: [row for row in rows if row.kind == kind] for kind in dict.fromkeys(row.kind for row in rows)
    }
    table(
        [
            "Cell",
            *(f"{use}, x {peer}" for use in ("Training", "Inference") for peer in ("torch", "fastest peer")),
        ],
        ((name, *_means(own)) for name, own in (kinds | {"All": rows}).items()),
    )
    ratios = ["x torch", "x fastest peer", "of peak"]
    table(
        ["Cell", "B, T, input, H", "Lengths", "Training ms", *ratios, "Inference ms", *ratios],
        (
            (first.kind, first.shape, "ragged" if first.ragged else "equal", *_cell(first), *_cell(second))
            for first, second in zip(rows[::2], rows[1::2], strict=True)
        ),
    )
    behind = sum(row.ratio(row.fastest) < 1 for row in rows)
    print(f"\nPeak: {rows[0].peak / 1e9:.0f} GFLOP/s. A peer is faster on {behind} of {len(rows)} rows.")


def run(shapes, kinds, chart=None):
    rows = [measure(*case) for case in product(kinds, shapes, (False, True), (True, False))]
    # The machine's peak is the best seen: a slow moment must not flatter the row measured in it.
    peak = max(row.peak for row in rows)
    report([row._replace(peak=peak) for row in rows])
    if chart:
        draw(rows, chart)


def draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    shapes = list(dict.fromkeys(row.shape for row in rows))
    for axes, training in zip(figure.subplots(1, 2, sharey=True, sharex=True), (True, False), strict=True):
        for (index, kind), ragged in product(
            enumerate(dict.fromkeys(row.kind for row in rows)), (False, True)
        ):
            own = [row for row in rows if (row.kind, row.ragged, row.training) == (kind, ragged, training)]
            places = [shapes.index(row.shape) + 0.2 * (index - 1) for row in own]
            style = {"color": f"C{index}", "markerfacecolor": "none" if ragged else None}
            axes.plot(
                [row.ratio(row.fastest) for row in own],
                places,
                "o",
                label=kind + ", ragged" * ragged,
                **style,
            )
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title="Training" if training else "Inference", xscale="log", xlabel="Times the fastest peer")
        axes.set_xticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
        axes.set_yticks(range(len(shapes)), map(str, shapes))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.supylabel("B, T, input, H", fontsize="medium")
    figure.savefig(path, dpi=110)
