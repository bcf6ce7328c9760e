"""A model as an object file and a C header."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gatewise.backends.cpu.runtime.jit import compile_object, lock
from gatewise.backends.cpu.stream.device import Interface, emit_device, scratch_is_static
from gatewise.backends.cpu.stream.program import StreamMemory
from gatewise.backends.cpu.target import KernelConfig
from gatewise.errors import InputError
from gatewise.export.targets import find_target, pointer_bits
from gatewise.outputs import StrPath, check_output, write_atomically
from gatewise.runtime.model import Model

MAX_WEIGHT_BYTES = 256 << 20

_HEADER = """\
/* Written by gatewise. Link with the object file of the same name, which holds the weights. */
#ifndef {upper}_H
#define {upper}_H

#include <stddef.h>
#include <stdint.h>

{constants}

#ifdef __cplusplus
extern "C" {{
#endif

/* The bytes that one stream needs, aligned as a float. To store or fork a stream, copy them. */
size_t {prefix}_state_size(void);

/* Call before the first step, and to start afresh. */
void {prefix}_reset(void *state);

/* One frame. It takes {upper}_SCRATCH_SIZE bytes of {place}. {returns}{extras_note} */
int32_t {prefix}_step(void *state, {arrays});

/* As many frames as `steps`, each array holding one after another. */
int32_t {prefix}_run(void *state, {arrays}, size_t steps);

/* The same with so many bytes at `scratch`, aligned as a float, in place of those.
   They mean nothing between calls, so all the streams of one thread can share them. */
int32_t {prefix}_run_with_scratch(void *state, {arrays}, size_t steps, void *scratch);

#ifdef __cplusplus
}}
#endif

#endif
"""


class Written(NamedTuple):
    header: Path
    state_bytes: int
    scratch_bytes: int
    # Where a step keeps its scratch, in words.
    place: str


def _identifier(name: str) -> str:
    """Names come from the model's file, and must not be able to end a comment."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def _header(model: Model, prefix: str, scratch_bytes: int, place: str) -> str:
    constants = {
        "STATE_SIZE": 4 * max(1, model.state_size),
        "SCRATCH_SIZE": scratch_bytes,
        "VOCABULARY": model.vocabulary,
    }
    types, note = ["int32_t" if port.dtype == "int64" else "float" for port in model.inputs], ""
    if model.is_shaped:
        arrays = []
        for side, ports in (("input", model.inputs), ("output", model.outputs)):
            for at, port in enumerate(ports):
                name = f"{side}{at if len(ports) > 1 else ''}"
                constants[f"{name.upper()}_SIZE"] = port.size
                arrays.append(f"const {types[at]} *{name}" if side == "input" else f"float *{name}")
                note += f"\n   `{name}` is {_identifier(port.name)}, of shape {list(port.shape)}."
    else:
        constants |= {
            "INPUT_SIZE": model.input_size,
            "OUTPUT_SIZE": model.output_size,
            "EXTRAS_SIZE": sum(model.extra_inputs.values()),
        }
        arrays = [
            f"const {types[0]} *input",
            *["const float *extras"] * bool(model.extra_inputs),
            "float *output",
        ]
        if listed := ", ".join(f"{_identifier(name)} ({size})" for name, size in model.extra_inputs.items()):
            has_defaults = all(port.default is not None for port in model.inputs[1:])
            note = (
                f"\n   `extras` holds, in this order: {listed}.{' NULL gives their defaults.' * has_defaults}"
            )
    refusal = ", or 1 for an integer out of range, which leaves the state as it was"
    return _HEADER.format(
        prefix=prefix,
        place=place,
        upper=prefix.upper(),
        constants="\n".join(
            f"#define {prefix.upper()}_{name} {value}" for name, value in constants.items() if value
        ),
        arrays=", ".join(arrays),
        returns=f"Returns 0{refusal if any(model.bounds) else ''}.",
        extras_note=note,
    )


def write_object(
    model: Model,
    path: StrPath,
    triple: str,
    cpu: str = "",
    prefix: str | None = None,
    precision: str = "float32",
    inputs: Iterable[StrPath] = (),
) -> Written:
    """The default prefix is the file's name. `inputs` are never replaced."""
    path, inputs = Path(path), list(inputs)
    check_output(path, inputs)
    if path.suffix.lower() not in (".o", ".obj"):
        raise InputError(f"an object file's name ends in .o or .obj, unlike {path}")
    header = path.with_suffix(".h")
    check_output(header, inputs)
    if prefix is None:
        prefix = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"[^A-Za-z0-9]", "_", path.stem))[:64]
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", prefix):
        raise InputError(f"a prefix is a letter and up to 63 letters, digits or underscores, not {prefix!r}")
    model.require_causal("an object file")
    if not model.is_shaped and any(port.dtype == "int64" for port in model.inputs[1:]):
        raise InputError("an object file takes further integer inputs only from a model made with an example")
    target = find_target(triple, cpu)
    program, weights = model.packed(KernelConfig(target, 4), precision)
    memory = StreamMemory(program, 1)
    scratch_bytes = 4 * (memory.shared + memory.private)
    if max(weights.nbytes, 4 * model.state_size, scratch_bytes) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"the weights or the state are past the limit of {MAX_WEIGHT_BYTES >> 20} MiB for an object"
        )
    others = len(model.inputs) - 1
    grouped = [1] * (1 + others) if model.is_shaped else [1, others][: 1 + bool(others)]
    interface = Interface(prefix, pointer_bits(target.triple), grouped)
    details = program, memory, weights, model.initial_state(), interface
    with lock:
        code = compile_object(target, lambda module: emit_device(module, *details))
    place = "static memory" if scratch_is_static(target) else "the stack"
    write_atomically(path, code)
    write_atomically(header, _header(model, prefix, scratch_bytes, place).encode())
    return Written(header, 4 * max(1, model.state_size), scratch_bytes, place)
