"""Checks and times the Triton back end.

python -m benchmarks.gpu                            # on a GPU: check everything, then time it
TRITON_INTERPRET=1 python -m benchmarks.gpu --tiny  # the same on the CPU; its times mean nothing
python -m benchmarks.gpu --compile                  # without a GPU: compile each kernel for sm_90
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.nn.utils.rnn import pack_padded_sequence
from triton.backends.compiler import GPUTarget

from benchmarks.speed import equations
from benchmarks.speed.cells import TORCH, eager_loop, retyped_lstm
from benchmarks.speed.timing import check, race, table
from gatewise import cells, nn
from gatewise.backends.triton import kernel, program
from gatewise.graph.passes.lowering import lower
from gatewise.graph.planning.schedule import Phase
from gatewise.nn._execution.options import step_for

DEVICE = "cpu" if kernel.is_interpreted() else "cuda"
MOST_SECONDS = 450
# What a program may have on every NVIDIA GPU from sm_80 on. An H100 allows 227 KB.
MOST_SHARED_BYTES = 99 * 1024
REGIMES = {"one launch": 1 << 40, "step by step": -1}
# Of a result's largest value. Reduced precision keeps 11 or 8 bits of each factor.
TOLERANCES = {"float32": 1e-5, "tf32": 1e-2, "bfloat16": 4e-2}
OPTIONS = {
    "recurrent_dropout": lambda size: {"recurrent_dropout": 0.25},
    "input_dropout": lambda size: {"input_dropout": 0.25},
    "zoneout": lambda size: {"zoneout": 0.25},
    "projection": lambda size: {"proj_size": size // 2},
    "bidirectional": lambda size: {"bidirectional": True},
}


class Case(NamedTuple):
    cell: str
    size: int
    steps: int
    rows: int
    # Keys of OPTIONS, "lengths", "packed" and "resets".
    features: tuple[str, ...] = ()
    precision: str = "float32"
    regime: str = "one launch"

    def columns(self):
        sizes = f"{self.size}, {self.steps}, {self.rows}"
        return f"`{self.cell}`", ", ".join(self.features), sizes, self.precision, self.regime

    def layer(self, backend):
        options = {
            k: v for name in OPTIONS if name in self.features for k, v in OPTIONS[name](self.size).items()
        }
        cell = retyped_lstm if self.cell == "user's lstm" else self.cell
        torch.manual_seed(0)
        return nn.Recurrent(cell, self.size, self.size, backend=backend, **options)


COLUMNS = ["Cell", "With", "H, T, B", "Precision", "Regime"]


class Run:
    """A case's layer and data. Its methods give the output and all gradients, each by another route."""

    def __init__(self, case):
        self.case, self.dtype = case, torch.bfloat16 if case.precision == "bfloat16" else torch.float32
        self.layer = case.layer("triton").to(DEVICE, self.dtype)
        self.reference = case.layer("reference").to(DEVICE, self.dtype).float()
        self.x = torch.randn(case.steps, case.rows, case.size).to(DEVICE, self.dtype).requires_grad_()
        self.gradient = torch.randn(case.steps, case.rows, self.layer.output_size).to(DEVICE, self.dtype)
        self.lengths = torch.randint(1, case.steps + 1, (case.rows,))
        self.arguments = {"lengths": self.lengths} if "lengths" in case.features else {}
        if "resets" in case.features:
            self.arguments["resets"] = (torch.rand(case.steps, case.rows) < 0.1).to(DEVICE)
        if "packed" in case.features:
            self.packed = pack_padded_sequence(self.x.detach(), self.lengths, enforce_sorted=False)
            self.x = self.packed.data.requires_grad_()
            self.gradient = pack_padded_sequence(self.gradient, self.lengths, enforce_sorted=False).data

    def _results(self, forward, module, x):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = (
            self.case.precision == "tf32"
        )
        with mock.patch.object(program, "ONE_LAUNCH_BYTES", REGIMES[self.case.regime]):
            output = forward(x)
            found = torch.autograd.grad(output, [x, *module.parameters()], self.gradient.to(output.dtype))
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return [output, *found]

    def through(self, module):
        def forward(x):
            if "packed" in self.case.features:
                return module(self.packed._replace(data=x))[0].data
            return module(x, **self.arguments)[0]

        return self._results(forward, module, self.x.to(next(module.parameters()).dtype))

    def cudnn(self):
        """torch's own layer with the same weights, where it can do the case."""
        case = self.case
        if case.cell not in ("lstm", "gru") or set(case.features) - {"packed", "projection", "bidirectional"}:
            return None
        options = {"proj_size": self.layer.proj_size} if self.layer.proj_size else {}
        kind = getattr(torch.nn, case.cell.upper())
        theirs = kind(case.size, case.size, bidirectional=self.layer.bidirectional, **options)
        theirs.to(DEVICE, self.dtype).load_state_dict(self.layer.state_dict())
        return partial(self.through, theirs)

    def eager(self):
        """The loop that a user would write. With options, the reference back end is such a loop."""
        if self.case.features or not hasattr(equations, self.case.cell):
            return self.through(self.reference)
        parameters = {key.removesuffix("_l0"): value for key, value in self.layer.named_parameters()}

        def forward(x):
            xp = type(TORCH)(**vars(TORCH) | {"zeros": x.new_zeros})
            return eager_loop(getattr(equations, self.case.cell), parameters, x, xp, self.case.size)

        return self._results(forward, self.layer, self.x)

    def verdict(self, tolerance):
        """Races between threads would show as results that differ from one run to the next."""

        def seeded(module):
            torch.manual_seed(1)
            return [result.cpu() for result in self.through(module)]

        first = seeded(self.layer)
        try:
            check("a result", first, seeded(self.reference), tolerance)
        except AssertionError as error:
            return f"WRONG: {error}"
        for _ in range(4 if DEVICE == "cuda" else 0):
            if not all(map(torch.equal, first, seeded(self.layer))):
                return "WRONG: differs between runs"
        return "right"


def checked_cases(names, size, steps, rows):
    case = partial(Case, size=size, steps=steps, rows=rows)
    for regime in REGIMES:
        for name in names:
            yield case(name, features=("bidirectional", "lengths", "resets"), regime=regime)
        if "lstm" in names:
            noisy = ("recurrent_dropout", "input_dropout", "zoneout", "projection", "bidirectional", "packed")
            yield case("lstm", features=noisy, regime=regime)
            yield case("user's lstm", regime=regime)
    if "lstm" in names:
        yield from (case("lstm", precision=precision) for precision in ("tf32", "bfloat16"))
        # A large batch gives each program more rows.
        yield Case("lstm", size, 2, 520 if DEVICE == "cuda" else rows)


def timed_cases(names, sizes, lengths, rows):
    small, middle, large = sizes
    for name in names:
        yield Case(name, small if name == "ltc" else middle, lengths[0], rows)
    if "lstm" not in names:
        return
    for feature in ("resets", "recurrent_dropout", "zoneout", "projection", "bidirectional"):
        yield Case("lstm", middle, lengths[0], rows, (feature,))
    for size in dict.fromkeys(sizes):
        for steps in lengths:
            yield from (Case("lstm", size, steps, rows, features) for features in ((), ("packed",)))
        yield from (Case("lstm", size, lengths[0], rows, (), precision) for precision in ("tf32", "bfloat16"))
    # Both regimes at two sizes show where one should give way to the other.
    yield Case("lstm", large, lengths[0], rows, regime="step by step")
    yield from (Case("lstm", 2 * large, lengths[0], rows, regime=regime) for regime in REGIMES)


def verdict(case, least_tolerance=0):
    try:
        return Run(case).verdict(max(TOLERANCES[case.precision], least_tolerance))
    except Exception as error:  # One kernel that fails to compile should not hide what the others do.
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def timing(case):
    run = Run(case)
    contenders = {"ours": partial(run.through, run.layer), "eager": run.eager, "cuDNN": run.cudnn()}
    seconds = race({name: [contender] for name, contender in contenders.items() if contender})
    ratios = [
        f"{seconds[name] / seconds['ours']:.2f}" if name in seconds else "" for name in ("eager", "cuDNN")
    ]
    return f"{seconds['ours'] * 1e3:.3g}", *ratios


def check_and_time(names, tiny):
    deadline, failures = time.monotonic() + MOST_SECONDS, []
    checked = list(checked_cases(names, *((5, 3, 3) if tiny else (37, 19, 11))))
    timed = list(timed_cases(names, *(((4, 4, 4), (2,), 2) if tiny else ((64, 128, 256), (100, 1000), 64))))
    # Over hundreds of steps, a cell that is chaotic or has a kink lets rounding errors grow.
    tolerances = [0] * len(checked) + [2e-3] * len(timed)
    if DEVICE == "cuda":
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
        # Most of the time goes into compiling. Workers share that, and leave the kernels in Triton's cache.
        with ProcessPoolExecutor(min(8, os.cpu_count() or 1), get_context("spawn")) as workers:
            verdicts = list(workers.map(verdict, checked + timed, tolerances))
    else:
        print("Triton's interpreter on the CPU: these times say nothing about a GPU.")
        verdicts = list(map(verdict, checked + timed, tolerances))
    failures += [found for found in verdicts if found != "right"]
    table(
        [*COLUMNS, "Result"],
        ((*case.columns(), found) for case, found in zip(checked, verdicts, strict=False)),
    )

    def rows():
        for case, found in zip(timed, verdicts[len(checked) :], strict=True):
            if found == "right" and time.monotonic() > deadline:
                failures.append(found := "out of time")
            yield *case.columns(), *(timing(case) if found == "right" else (found, "", ""))

    table([*COLUMNS, "ms, forward and backward", "x eager loop", "x cuDNN"], rows())
    return failures


def kernels_of(case):
    """Those for inference and for training, without running them."""
    features = tuple(name for name in case.features if name in ("resets", "recurrent_dropout", "zoneout"))
    step = lower(step_for(case.layer(None).traced_layers()[0], features)).step
    wanted = tuple(node for node in step.inputs + step.parameters if node.op in ("input", "parameter"))
    programs = [program.forward_program(step, case.precision, saving) for saving in (False, True)]
    programs.append(program.backward_program(step, case.precision, wanted))
    with mock.patch.object(program, "ONE_LAUNCH_BYTES", REGIMES[case.regime]):
        found = [each.kernels(phase, case.rows) for each in programs for phase in Phase]
    return list({each.text: each for listed in found for each in listed if each}.values())


def resources(generated):
    """Bytes of shared memory, registers a thread, and bytes spilled a thread, when compiled for sm_90."""
    signature = dict.fromkeys(kernel.INTEGERS, "i64") | dict.fromkeys(kernel.TABLES, "*i64")
    for index, key in enumerate(generated.keys):
        is_half = isinstance(key, program.Packed) and generated.precision == "bfloat16"
        signature[f"p{index}"] = "*bf16" if is_half else "*fp32"
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(kernel.INTEGERS), len(signature))}
    source = triton.compiler.ASTSource(generated.function, signature, attrs=aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), kernel.OPTIONS)
    if generated.precision == "float32" and "tf32" in compiled.asm["ptx"]:
        raise AssertionError("a float32 kernel uses TF32")
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "kernel.cubin"), "wb") as file:
            file.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return compiled.metadata.shared, int(registers), int(stack)


def compile_all(names, tiny):
    cases = [*checked_cases(names, 37, 19, 11), *timed_cases(names, (64, 128, 256), (100,), 64)]
    cases += [Case("lstm", 256, 100, 1024, (), precision) for precision in TOLERANCES if "lstm" in names]
    if tiny:
        cases = [Case(name, 20, 1, 1, (), precision) for name in names for precision in TOLERANCES]
    failures = []

    def rows():
        for case in cases:
            used = [resources(generated) for generated in kernels_of(case)]
            shared, registers, spilled = map(max, zip(*used, strict=True))
            if shared > MOST_SHARED_BYTES:
                failures.append(case)
            yield *case.columns(), len(used), shared, registers, spilled

    table([*COLUMNS, "Kernels", "Shared bytes", "Registers", "Spilled bytes"], rows())
    return failures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    # At these sizes the others have several heads, which this back end refuses.
    one_head = [name for name, cell in cells.CELLS.items() if cell.options.get("heads", 1) == 1]
    parser.add_argument("--cells", nargs="+", choices=one_head, default=one_head, metavar="NAME")
    parser.add_argument("--tiny", action="store_true", help="sizes that the interpreter gets through")
    parser.add_argument("--compile", action="store_true", help="only compile the kernels, for sm_90")
    arguments = parser.parse_args()
    if arguments.compile and kernel.is_interpreted():
        parser.error("--compile needs TRITON_INTERPRET unset")
    if not (arguments.compile or torch.cuda.is_available() or kernel.is_interpreted()):
        parser.error("torch finds no GPU; without one, use --compile, or --tiny with TRITON_INTERPRET=1")
    failures = (compile_all if arguments.compile else check_and_time)(arguments.cells, arguments.tiny)
    print(f"\n{len(failures)} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
