"""Object files, linked with C compilers and run: here, under qemu-user, and in node."""

import ctypes
import json
import platform
import re
import shutil
import subprocess
import sys
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
from cli.running import status_of
from onnx import helper
from streaming import assert_close, frames, onnx_file, run_onnx, whole

import gatewise
from gatewise import Stream, nn

STEPS = 6
# No C library: it reads the frames from standard input, and writes each output twice, by `step` and by `run`.
PROGRAM = r"""
#include "net.h"
#define STEPS 6
#ifdef __riscv
#define TRAP "ecall"
#else
#define TRAP "svc 0"
#endif
#ifdef NET_VOCABULARY
static int32_t input[STEPS + 1][NET_INPUT_SIZE] = {[STEPS] = {NET_VOCABULARY}};
#else
static float input[STEPS][NET_INPUT_SIZE];
#endif
#ifdef NET_EXTRAS_SIZE
#define EXTRAS NULL,
#else
#define EXTRAS
#endif
static float output[2][STEPS][NET_OUTPUT_SIZE], memory[NET_STATE_SIZE / 4 + 2];

static long call(long number, long a, void *b, long c) {
#if defined __x86_64__
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
#else
    register long r0 __asm__(REGISTER "0") = a, r1 __asm__(REGISTER "1") = (long)b;
    register long r2 __asm__(REGISTER "2") = c, chosen __asm__(NUMBER) = number;
    __asm__ volatile(TRAP : "+r"(r0) : "r"(r1), "r"(r2), "r"(chosen) : "memory");
    return r0;
#endif
}

ENTRY void _start(void) {
    float *state = memory + 1, *end = state + NET_STATE_SIZE / 4;
    int wrong = net_state_size() != NET_STATE_SIZE;
    *memory = *end = 7;
    call(READ, 0, input, STEPS * sizeof *input);
    net_reset(state);
    for (int t = 0; t < STEPS; t++) {
        wrong |= net_step(state, input[t], EXTRAS output[0][t]);
#ifdef NET_VOCABULARY
        wrong |= !net_step(state, input[STEPS], EXTRAS output[0][t]);
#endif
    }
    net_reset(state);
    wrong |= net_run(state, *input, EXTRAS *output[1], STEPS);
    call(WRITE, 1, output, sizeof output);
    call(EXIT, wrong || *memory != 7 || *end != 7, 0, 0);
}
"""
X86 = "-DREAD=0 -DWRITE=1 -DEXIT=60 -DENTRY=__attribute__((force_align_arg_pointer))"
ARM64 = '-DREAD=63 -DWRITE=64 -DEXIT=93 -DENTRY= -DREGISTER="x" -DNUMBER="x8"'
THUMB = '-DREAD=3 -DWRITE=4 -DEXIT=1 -DENTRY= -DREGISTER="r" -DNUMBER="r7" -mthumb'
RISCV = '-DREAD=63 -DWRITE=64 -DEXIT=93 -DENTRY= -DREGISTER="a" -DNUMBER="a7" -Wl,--no-relax'


class Device(NamedTuple):
    options: str
    compiler: str
    emulator: str


DEVICES = {
    "x86-64": Device("--target x86_64-linux-gnu", f"x86_64-linux-gnu-gcc {X86}", ""),
    "native": Device("--target native", f"x86_64-linux-gnu-gcc {X86}", ""),
    "AArch64": Device("--target aarch64-linux-gnu", f"aarch64-linux-gnu-gcc {ARM64}", "qemu-aarch64"),
    "Cortex-M4": Device(
        "--target thumbv7em-none-eabihf --cpu cortex-m4",
        f"arm-none-eabi-gcc {THUMB} -mcpu=cortex-m4 -mfloat-abi=hard",
        "qemu-arm",
    ),
    "AVX2": Device(
        "--target x86_64-linux-gnu --cpu x86-64-v3", f"x86_64-linux-gnu-gcc {X86}", "qemu-x86_64 -cpu max"
    ),
    "RV64": Device("--target riscv64-linux-gnu", f"riscv64-linux-gnu-gcc {RISCV}", "qemu-riscv64"),
    "RV64V": Device(
        "--target riscv64gcv-linux-gnu", f"riscv64-linux-gnu-gcc {RISCV}", "qemu-riscv64 -cpu rv64,v=true"
    ),
    "RV32": Device(
        "--target riscv32imafc-none-elf",
        f"riscv64-linux-gnu-gcc {RISCV} -march=rv32imafc -mabi=ilp32f",
        "qemu-riscv32",
    ),
    "Cortex-M0": Device(
        "--target thumbv6m-none-eabi", f"arm-none-eabi-gcc {THUMB} -mcpu=cortex-m0", "qemu-arm"
    ),
}


def export(*arguments):
    return status_of("export", *arguments)


def outputs_on(name, folder, x, *options):
    """What the object for `folder`'s model gives, linked with nothing but the compiler's own runtime."""
    device = DEVICES[name]
    compiler, emulator = device.compiler.split(), device.emulator.split()
    programs = compiler[:1] + emulator[:1]
    if not all(map(shutil.which, programs)) or sys.platform != "linux":
        pytest.skip(f"needs {' and '.join(programs)} on Linux")
    if not emulator and platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 processor")
    assert export(folder / "model", "-o", folder / "net.o", *device.options.split(), *options) == 0
    (folder / "main.c").write_text(PROGRAM)
    flags = "-O1 -Wall -Werror -ffreestanding -nostdlib -static main.c net.o -lgcc -o main"
    subprocess.run(compiler + flags.split(), cwd=folder, check=True)
    result = subprocess.run([*emulator, folder / "main"], input=x.tobytes(), capture_output=True, check=True)
    by_step, by_run = np.frombuffer(result.stdout, np.float32).reshape(2, STEPS, 1, -1)
    np.testing.assert_array_equal(by_step, by_run)
    return by_step


@pytest.mark.parametrize("device", DEVICES)
def test_a_language_model(device, tmp_path):
    embedding, lstm, norm = torch.nn.Embedding(9, 7), torch.nn.LSTM(7, 21), torch.nn.LayerNorm(21)
    gatewise.save([embedding, lstm, norm, torch.nn.LogSoftmax(-1)], tmp_path / "model")
    tokens = np.array([[0], [8], [3], [3], [5], [1]], np.int32)
    expected = norm(lstm(embedding(torch.from_numpy(tokens)))[0]).log_softmax(-1)
    assert_close(outputs_on(device, tmp_path, tokens), expected.detach().numpy())


@pytest.mark.parametrize("device", ["native", "AArch64", "Cortex-M4"])
def test_an_input_with_a_default(device, tmp_path):
    layer, x = nn.Recurrent("cfc", 5, 11, backend="reference"), frames(STEPS, 1, 5)
    gatewise.save(layer, tmp_path / "model")
    assert_close(outputs_on(device, tmp_path, x), whole(layer, x))
    in_int8 = outputs_on(device, tmp_path, x, "--precision", "int8")
    np.testing.assert_allclose(in_int8, whole(layer, x), atol=0.01)


@pytest.mark.parametrize("device", ["native", "AArch64", "Cortex-M4"])
def test_int8_products_equal_the_streams(device, tmp_path):
    # One product: after a tanh, processors differ in the last bit, and may round to different 16-bit levels.
    layer, x = torch.nn.Linear(37, 21), frames(STEPS, 1, 37)
    gatewise.save(layer, tmp_path / "model")
    found = outputs_on(device, tmp_path, x, "--precision", "int8")
    assert_close(found, Stream(layer, precision="int8").run(x))


@pytest.mark.parametrize("device", ["x86-64", "AVX2", "AArch64", "RV64"])
def test_float16_weights_are_the_nearest_such(device, tmp_path):
    layer, x = torch.nn.Linear(37, 21), frames(STEPS, 1, 37)
    gatewise.save(layer, tmp_path / "model")
    layer.weight.data = layer.weight.half().float()
    assert_close(outputs_on(device, tmp_path, x, "--precision", "float16"), whole(layer, x))


class Echo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = torch.nn.Conv1d(1, 2, 3, 2), torch.nn.GRUCell(8, 5)

    def forward(self, mic, far, gain, h):
        h = self.gru(self.conv((mic - gain * far)[None]).flatten(1), h)
        return h.softmax(1), mic * h[:, :1], h


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """The command for a file with two signals in and two out, its inputs, and its outputs."""
    path, module, h = tmp_path_factory.mktemp("echo") / "echo.onnx", Echo(), torch.zeros(1, 5)
    mic, far = torch.from_numpy(frames(2, STEPS, 1, 9))
    names = {"input_names": ["mic", "far", "gain", "h"], "output_names": ["shares", "clean", "last"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (mic[0], far[0], torch.ones(()), h), path, dynamo=False, **names)
    found = []
    for pair in zip(mic, far, strict=True):
        *outputs, h = module(*pair, 0.5, h)
        found.append(outputs)
    roles = ["--example", "mic=1x9", "--example", "far=1,9", "--state", "h=last", "--constants", "gain=0.5"]
    outputs = [torch.stack(own).detach().numpy().ravel() for own in zip(*found, strict=True)]
    return [path, *roles], [mic.numpy().ravel(), far.numpy().ravel()], outputs


def test_several_inputs_and_outputs_and_a_state_without_scratch(echo, tmp_path):
    if not shutil.which("gcc") or sys.platform != "linux":
        pytest.skip("needs gcc on Linux")
    arguments, inputs, expected = echo
    assert export(*arguments, "-o", tmp_path / "net.o", "--target", "native") == 0
    subprocess.run(
        [
            "gcc",
            "-shared",
            "-Wall",
            "-Werror",
            "-include",
            "net.h",
            "-xc",
            "/dev/null",
            "-xnone",
            "net.o",
            "-o",
            "net.so",
        ],
        cwd=tmp_path,
        check=True,
    )
    library, state, outputs = (
        ctypes.CDLL(tmp_path / "net.so"),
        np.ones(5, np.float32),
        list(map(np.empty_like, expected)),
    )
    assert library.net_state_size() == state.nbytes
    library.net_reset(state.ctypes)
    assert library.net_run(*(own.ctypes for own in (state, *inputs, *outputs)), ctypes.c_size_t(STEPS)) == 0
    assert_close(np.concatenate(outputs), np.concatenate(expected))


IN_NODE = """
const fs = require("fs"), [inputs, sizes] = JSON.parse(fs.readFileSync(0));
const net = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync("net.wasm"))).exports;
let end = net.memory.grow(1) * 65536;
const floats = (size) => new Float32Array(net.memory.buffer, (end += 4 * size) - 4 * size, size);
const [state, ...arrays] = [net.net_state_size() / 4, ...inputs.map((x) => x.length), ...sizes].map(floats);
inputs.forEach((x, at) => arrays[at].set(x));
net.net_reset(state.byteOffset);
process.exitCode = net.net_run(state.byteOffset, ...arrays.map((x) => x.byteOffset), 6);
console.log(JSON.stringify(arrays.slice(inputs.length).flatMap((y) => [...y])));
"""


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("int8", 1e-2)])
def test_webassembly_with_simd(precision, tolerance, echo, tmp_path):
    if not (shutil.which("wasm-ld") and shutil.which("node")):
        pytest.skip("needs wasm-ld and node")
    arguments, inputs, expected = echo
    assert export(*arguments, "-o", tmp_path / "net.o", "--target", "wasm32", "--precision", precision) == 0
    subprocess.run(
        ["wasm-ld", "--no-entry", "--export-all", "net.o", "-o", "net.wasm"], cwd=tmp_path, check=True
    )
    given = json.dumps([[x.tolist() for x in inputs], [y.size for y in expected]])
    found = json.loads(subprocess.check_output(["node", "-e", IN_NODE], input=given, cwd=tmp_path, text=True))
    np.testing.assert_allclose(found, np.concatenate(expected), atol=tolerance)
    # The opcode of f32x4.mul.
    assert b"\xfd\xe6\x01" in (tmp_path / "net.wasm").read_bytes()


def test_a_time_axis_on_the_command_line(tmp_path):
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[2, 0])
    onnx_file(tmp_path / "net.onnx", [node], {"x": [1, 2, "time"]}, ["y"], {"w": frames(3, 2, 3)})
    roles = "--example", "x=1x2x1", "--time-axis", "2"
    assert export(tmp_path / "net.onnx", *roles, "-o", tmp_path / "net.safetensors") == 0
    x = frames(1, 2, 7)
    assert_close(Stream(tmp_path / "net.safetensors").run(x), *run_onnx(tmp_path / "net.onnx", x=x))


def test_neon_and_a_shared_library(tmp_path):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs aarch64-linux-gnu-gcc")
    gatewise.save(torch.nn.GRU(8, 8), tmp_path / "model")
    options = "--target", "aarch64-linux-gnu", "--cpu", "cortex-a72", "--prefix", "wake"
    assert export(tmp_path / "model", "-o", tmp_path / "net.o", *options) == 0
    # `-z text` refuses code that is not position-independent.
    link = "aarch64-linux-gnu-gcc -shared -nostdlib -Wl,-z,text,-z,defs,--fatal-warnings net.o -o net.so"
    subprocess.run(link.split(), cwd=tmp_path, check=True)
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "net.so"], text=True)
    assert re.search(r"fmla\s+v\d+\.4s", code)
    assert "<wake_step>" in code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model -o net.o", "needs --target"),
        ("model -o net.onnx --precision int8", "for an object file"),
        ("model -o model", "also an input"),
        ("absent -o net.onnx", "cannot read"),
        ("model -o net.h --target aarch64-linux-gnu", "ends in .o"),
        ("model -o net.o --target z80", "cannot write an object for 'z80'"),
        ("model -o net.o --target aarch64-linux-gnu --cpu pentium", "no CPU 'pentium'"),
        ("model -o net.o --target thumbv6m-none-eabihf", "passes floats in registers"),
        ("model -o net.o --target aarch64-linux-gnu --prefix a-b", "a prefix is"),
        ("model -o net.onnx --example x=1x0", "--example x=1x0: a shape is written as"),
        ("model -o net.onnx --example x=99999x99999", "past the limit"),
        ("model -o net.onnx --example x=absent.npy", "No such file"),
        ("model -o net.onnx --state h", "NAME=VALUE"),
        ("model -o net.onnx --constants rate=fast", "a constant is a number"),
        ("model -o net.onnx --time-axis 1", "needs an example"),
        ("model -o net.onnx --example x=1x2", "a saved model has its own"),
        ("both -o net.o --target aarch64-linux-gnu", "bidirectional"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    gatewise.save(torch.nn.GRU(2, 2), "model")
    gatewise.save(torch.nn.GRU(2, 2, bidirectional=True), "both")
    assert export(*arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path.name for path in tmp_path.iterdir()} == {"model", "both"}
