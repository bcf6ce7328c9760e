"""The `export` command. It needs no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gatewise.cli.replacing import check_replaces_only_a_model
from gatewise.cli.terminal import say
from gatewise.errors import InputError
from gatewise.outputs import check_output

if TYPE_CHECKING:
    from gatewise.capture.roles import Roles
    from gatewise.runtime.model import Model


def _network(path: Path, roles: "Roles") -> "Model":
    from gatewise.api.sources import as_model
    from gatewise.capture.assembly import ObstacleError

    try:
        return as_model(path, roles=roles)
    except ObstacleError as error:
        if len(error.lines) == 1:
            raise
        for line in error.lines:
            say(f"- {line}")
        raise InputError(f"cannot stream {path}, for the reasons above") from error


def export(
    model: Annotated[Path, Argument(metavar="MODEL", help="A saved model, or an ONNX file.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Ends in .onnx, .safetensors or .o.")
    ],
    example: Annotated[
        list[str] | None, Option(metavar="INPUT=SHAPE", help="Each input of one call, such as input=1x576.")
    ] = None,
    state: Annotated[
        list[str] | None, Option(metavar="INPUT=OUTPUT", help="Each input that an output feeds.")
    ] = None,
    constants: Annotated[
        list[str] | None, Option(metavar="INPUT=VALUE", help="Each input that never changes.")
    ] = None,
    time_axis: Annotated[
        list[str] | None, Option(metavar="[INPUT=]AXIS", help="Of a network for whole sequences.")
    ] = None,
    target: Annotated[
        str | None,
        Option(metavar="TRIPLE", help="Write an object file: for native, or such as for aarch64-linux-gnu."),
    ] = None,
    cpu: Annotated[
        str | None,
        Option(
            metavar="NAME", help="LLVM's name, or native.", show_default="any of the target, which is slower"
        ),
    ] = None,
    prefix: Annotated[
        str | None, Option(metavar="NAME", help="Starts each name in C.", show_default="the file's name")
    ] = None,
    precision: Annotated[
        str, Option(metavar="float32|float16|int8", help="Of an object's matrices.")
    ] = "float32",
) -> None:
    """Write a model as ONNX, or as an object file with a C header."""
    from gatewise.api.sources import is_onnx, save
    from gatewise.cli.roles import roles_of

    check_output(output, [model])
    roles = roles_of(example or [], state or [], constants or [], time_axis or [])
    if target is not None:
        from gatewise.export.objects import write_object

        written = write_object(_network(model, roles), output, target, cpu or "", prefix, precision, [model])
        say(f"wrote {output} and {written.header}")
        sizes = f"{written.state_bytes:,} bytes of state, and a step takes {written.scratch_bytes:,}"
        say(f"a stream has {sizes} of {written.place}")
        if cpu is None and target.startswith("x86_64"):
            say("it uses only SSE2; --target native, or --cpu x86-64-v3 for AVX2, can be over twice as fast")
        return
    if cpu is not None or prefix is not None or precision != "float32":
        raise InputError("--cpu, --prefix and --precision are for an object file; name its --target")
    if output.suffix.lower() not in (".onnx", ".safetensors"):
        raise InputError(f"{output} should end in .onnx or .safetensors; an object file needs --target")
    if output.suffix.lower() == ".safetensors":
        check_replaces_only_a_model(output)
    save(_network(model, roles) if roles.are_given or is_onnx(model) else model, output)
    say(f"wrote {output}")
