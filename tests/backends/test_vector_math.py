"""The generated activations against NumPy's in extended precision."""

import ctypes
import math
from functools import cache

import numpy as np
import pytest

from gatewise.backends.cpu.codegen.builder import I64, POINTER, FunctionBuilder
from gatewise.backends.cpu.codegen.vector_math import OPERATIONS
from gatewise.backends.cpu.runtime import jit
from gatewise.backends.cpu.target import KernelConfig, host

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "softplus": lambda x: np.logaddexp(0, x),
}
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@cache
def _library(itemsize):
    def generate(module):
        for name in (*EXACT, "erf"):
            code = FunctionBuilder(
                module, KernelConfig(host(), itemsize), f"vector_{name}", values=POINTER, size=I64
            )
            values, size = code.arguments
            with code.loop(0, size, 16) as at:
                (values + at).store(OPERATIONS[name]((values + at).load(16)))
            code.finish()

    return jit.link(jit.compile_object(host(), generate), [f"vector_{name}" for name in (*EXACT, "erf")], {})


def apply(name, x):
    padded = np.concatenate([x, np.ones(16, x.dtype)])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    signature(_library(x.itemsize)[f"vector_{name}"])(padded.ctypes.data, len(x))
    return padded[: len(x)]


def samples(name, dtype):
    random = np.random.default_rng(0)
    if name == "log":
        return np.exp(
            np.concatenate([random.uniform(-80, 80, 50_000), random.normal(0, 0.1, 50_000)])
        ).astype(dtype)
    tiny = np.exp(random.uniform(-60, 0, 20_000)) * random.choice([-1, 1], 20_000)
    return np.concatenate([random.uniform(-80, 80, 50_000), random.normal(0, 3, 50_000), tiny]).astype(dtype)


@each_type
@pytest.mark.parametrize("name", EXACT)
def test_relative_error_is_a_few_units_in_the_last_place(name, dtype):
    x = samples(name, dtype)
    exact = EXACT[name](x.astype(np.longdouble))
    assert np.abs(apply(name, x) / exact - 1).max() < 6 * np.finfo(dtype).eps


@each_type
def test_gates_stay_in_their_range(dtype):
    x = np.linspace(-30, 30, 1_000_001, dtype=dtype)
    assert np.abs(apply("tanh", x)).max() == 1
    assert 0 <= apply("sigmoid", x).min() <= apply("sigmoid", x).max() <= 1


@each_type
def test_erf_and_the_sine_of_infinity(dtype):
    x = samples("erf", dtype)
    assert np.abs(apply("erf", x) / np.vectorize(math.erf, [float])(x) - 1).max() < 30 * np.finfo(dtype).eps
    assert np.isnan(
        [apply(name, np.array([np.inf, -np.inf, np.nan], dtype)) for name in ("sin", "cos")]
    ).all()


@each_type
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "softplus"])
def test_the_ends_are_exact_and_nan_passes(name, dtype):
    large = np.finfo(dtype).max
    x = np.array(
        [np.nan, -np.inf, np.inf, *([0, 1, -1] if name == "log" else [-large, large, -1e4, 1e4])], dtype
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(apply(name, x), EXACT[name](x))
