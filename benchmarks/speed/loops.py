"""Researchers' own loops through `gatewise.scan`, forward plus backward, against the eager loop and JAX.

python -m benchmarks.speed.loops [NAME ...] [--threads 1]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial

import torch
from torch.utils import _pytree as pytree

import gatewise
from benchmarks.speed.recurrences import CASES, eager
from benchmarks.speed.timing import check, race, table, thread_counts, torch_threads

FIRST_CALL = """
import time, torch, gatewise
from benchmarks.speed.recurrences import CASES
case = CASES["lstm"]()
start = time.perf_counter()
gatewise.scan(case.step, case.init, case.xs)[1].sum().backward()
print(time.perf_counter() - start)
"""


def training(scan, case):
    """A call that gives the outputs, and the gradients of the inputs and the weights."""
    leaves = [own for own in pytree.tree_leaves((case.xs, case.static, case.weights)) if own is not None]
    leaves = [own for own in leaves if own.requires_grad]

    def run():
        ys = scan(case.step, case.init, case.xs, case.static)[1]
        return [ys, *torch.autograd.grad(ys, leaves, case.gradient)]

    return run


def _jax(case):
    import jax

    def network(xs, static, weights):
        step = case.jax_step(weights, static)
        return jax.lax.scan(step, pytree.tree_map(torch.Tensor.numpy, case.init), xs)[1]

    @jax.jit
    def both(gradient, *leaves):
        ys, back = jax.vjp(network, *leaves)
        return [ys, *back(gradient)]

    given = case.gradient, case.xs, case.static, case.weights
    arguments = pytree.tree_map_only(torch.Tensor, lambda own: jax.numpy.asarray(own.detach().numpy()), given)
    return lambda: jax.block_until_ready(both(*arguments))


def _rows(names, threads):
    for name in names:
        torch.manual_seed(0)
        case = CASES[name]()
        contenders = {"scan": training(gatewise.scan, case), "eager": training(eager, case)}
        expected = contenders["eager"]()
        check(name, contenders["scan"](), expected, 1e-3)
        if name == "lstm":
            layer = gatewise.nn.LSTM(*case.weights["weight_hh"].shape[1:] * 2)
            for key in case.weights:
                setattr(layer, f"{key}_l0", case.weights[key])
            contenders["layer"] = training(lambda _, init, xs, static, layer=layer: layer(xs)[::-1], case)
            check("the layer", contenders["layer"](), expected)
        with_jax = {"JAX": _jax(case)} if case.jax_step else {}
        for run in with_jax.values():
            check(f"{name} on JAX", run()[:1], expected[:1], 1e-3)
        row = [name, case.sizes]
        for count in threads:
            with torch_threads(count):
                seconds = race({key: [run] for key, run in (contenders | with_jax).items()})
            ours = seconds.pop("scan")
            row += f"{ours * 1e3:.3g}", ", ".join(f"{own / ours:.2f}x {key}" for key, own in seconds.items())
        yield row


def run(names=tuple(CASES), threads=None):
    """JAX takes all cores, whatever the thread count."""
    threads = threads or thread_counts()
    times = [label for count in threads for label in (f"ms, threads: {count}", "Speed-up")]
    table(["Loop", "Sizes", *times], _rows(names, threads))
    if "lstm" in names:
        with tempfile.TemporaryDirectory() as cache:
            fresh = partial(subprocess.check_output, env=os.environ | {"GATEWISE_CACHE": cache})
            print(f"\nThe LSTM's first call, cold: {float(fresh([sys.executable, '-c', FIRST_CALL])):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed.loops", description="Prints a Markdown table."
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--threads", nargs="+", type=int, help="default: one, and all")
    arguments = parser.parse_args()
    run(arguments.names or tuple(CASES), arguments.threads)
