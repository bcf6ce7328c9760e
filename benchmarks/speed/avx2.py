"""Hold every contender to AVX2. This has to happen before any of them is imported."""

import ctypes
import os
import signal

import numpy as np
from llvmlite import binding, ir

from gatewise.backends.cpu.codegen.builder import I32, POINTER, VOID
from gatewise.backends.cpu.runtime import jit
from gatewise.backends.cpu.target import host

VARIABLES = {
    "GATEWISE_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
# From Linux's x86-64 headers: a system call, its request, a flag, and registers as words of a ucontext_t.
ARCH_PRCTL, ARCH_SET_CPUID, SA_SIGINFO = 158, 0x1012, 4
RBX, RDX, RAX, RCX, RIP = 16, 17, 18, 19, 21
AVX512F = 1 << 16
_alive = []


def hold():
    os.environ.update(VARIABLES)
    if host().vector_bytes > 32:
        _load_onnxruntime_without_avx512()


def _generate(module):
    builder = ir.IRBuilder(
        ir.Function(module, ir.FunctionType(VOID, [POINTER]), "cpuid").append_basic_block()
    )
    places = [builder.gep(builder.function.args[0], [I32(index)], source_etype=I32) for index in range(4)]
    kind = ir.FunctionType(ir.LiteralStructType([I32] * 4), [I32] * 2)
    asked = [builder.load(place, typ=I32) for place in places[::2]]
    answer = builder.asm(kind, "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", asked, side_effect=True)
    for index, place in enumerate(places):
        builder.store(builder.extract_value(answer, index), place)
    builder.ret_void()


def _load_onnxruntime_without_avx512():
    """It has no setting for this and asks the processor, so we answer in its place while it loads."""
    binding.initialize_native_asmparser()
    libc, library = ctypes.CDLL(None), jit.link(jit.compile_object(host(), _generate), ["cpuid"], {})
    cpuid = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["cpuid"])

    @ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))
    def answer(number, info, context):
        if ctypes.string_at(context[RIP], 2) != b"\x0f\xa2":
            os.abort()
        values = (ctypes.c_uint32 * 4)(context[RAX], 0, context[RCX], 0)
        lists_features = (values[0], values[2]) == (7, 0)
        libc.syscall(ARCH_PRCTL, ARCH_SET_CPUID, 1)
        cpuid(values)
        libc.syscall(ARCH_PRCTL, ARCH_SET_CPUID, 0)
        values[1] &= ~(AVX512F * lists_features)
        context[RAX], context[RBX], context[RCX], context[RDX] = values
        context[RIP] += 2

    # Threads that start meanwhile go on trapping, so the handler stays.
    _alive.extend((library, answer))
    action = (ctypes.c_uint64 * 19)(ctypes.cast(answer, ctypes.c_void_p).value, *[0] * 16, SA_SIGINFO)
    libc.sigaction(signal.SIGSEGV, action, None)
    if libc.syscall(ARCH_PRCTL, ARCH_SET_CPUID, 0):
        raise SystemExit("--avx2 needs a processor without AVX-512, or Linux with the cpuid_fault feature")
    try:
        import onnxruntime
        from onnxruntime.datasets import get_example

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(get_example("sigmoid.onnx"), options)
        session.run(None, {"x": np.zeros((3, 4, 5), "float32")})
    finally:
        libc.syscall(ARCH_PRCTL, ARCH_SET_CPUID, 1)
