"""A model as an object file and a C header."""

import re
from collections.abc import Iterable
from pathlib import Path

from gatewise.backends.cpu.runtime.jit import compile_object, lock
from gatewise.backends.cpu.stream.device import emit_device, state_bytes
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

/* One frame. {returns}{extras_note} */
int32_t {prefix}_step(void *state, const {frame} *input, {extras}float *output);

/* As many frames as `steps`, each array holding one after another. */
int32_t {prefix}_run(void *state, const {frame} *input, {extras}float *output, size_t steps);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _header(model: Model, prefix: str, size: int) -> str:
    constants = {"INPUT_SIZE": model.input_size, "OUTPUT_SIZE": model.output_size, "STATE_SIZE": size}
    constants |= {"VOCABULARY": model.vocabulary, "EXTRAS_SIZE": sum(model.extra_inputs.values())}
    # Names come from the model's file, and must not be able to end a comment.
    listed = ", ".join(
        f"{re.sub(r'[^A-Za-z0-9_]', '_', name)} ({size})" for name, size in model.extra_inputs.items()
    )
    has_defaults = model.extra_inputs.keys() <= model.defaults.keys()
    note = f"\n   `extras` holds, in this order: {listed}.{' NULL gives their defaults.' * has_defaults}"
    refusal = ", or 1 for a token outside the vocabulary, which leaves the state as it was"
    return _HEADER.format(
        prefix=prefix,
        upper=prefix.upper(),
        constants="\n".join(
            f"#define {prefix.upper()}_{name} {value}" for name, value in constants.items() if value
        ),
        frame="int32_t" if model.vocabulary else "float",
        returns=f"Returns 0{refusal if model.vocabulary else ''}.",
        extras="const float *extras, " if listed else "",
        extras_note=note if listed else "",
    )


def write_object(
    model: Model,
    path: StrPath,
    triple: str,
    cpu: str = "",
    prefix: str | None = None,
    precision: str = "float32",
    inputs: Iterable[StrPath] = (),
) -> Path:
    """Returns the header's path. The default prefix is the file's name. `inputs` are never replaced."""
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
    target = find_target(triple, cpu)
    layout, weights = model.packed(KernelConfig(target, 4), precision)
    if max(weights.nbytes, state_bytes(layout)) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"the weights or the state are past the limit of {MAX_WEIGHT_BYTES >> 20} MiB for an object"
        )
    details = layout, weights, model.initial_state(), prefix, pointer_bits(triple)
    with lock:
        code = compile_object(target, lambda module: emit_device(module, *details))
    write_atomically(path, code)
    write_atomically(header, _header(model, prefix, state_bytes(layout)).encode())
    return header
