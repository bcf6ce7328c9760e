"""The multiply-add peak of the cores in use: independent multiply-adds that never touch memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from gatewise.backends.cpu.codegen.builder import POINTER, FunctionBuilder
from gatewise.backends.cpu.runtime import jit
from gatewise.backends.cpu.sequence.kernel import default_target
from gatewise.backends.cpu.target import KernelConfig

CHAINS, ROUNDS = 12, 2_000_000
CONFIG = KernelConfig(default_target(), 4)


def _generate(module):
    code, lanes = FunctionBuilder(module, CONFIG, "spin", values=POINTER), CONFIG.lanes
    (data,) = code.arguments
    factor = data.load(lanes)
    sums = [code.variable((data + chain).load(lanes)) for chain in range(CHAINS)]
    with code.loop(0, ROUNDS):
        for total in sums:
            total.set(code.intrinsic("fmuladd", factor, factor, total.get()))
    for chain, total in enumerate(sums):
        (data + chain * lanes).store(total.get())
    code.finish()


@cache
def _library():
    return jit.link(jit.compile_object(CONFIG.target, _generate), ["spin"], {})


def peak_flops(threads):
    """The best of a few runs on `threads` threads at once."""
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_library()["spin"])
    buffers = [(ctypes.c_float * (CHAINS * CONFIG.lanes))() for _ in range(threads)]
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(spin, buffers))
            seconds.append(time.perf_counter() - start)
    return threads * ROUNDS * CHAINS * CONFIG.lanes * 2 / min(seconds)
