"""The `export` command. It needs no torch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gatewise.cli.replacing import check_replaces_only_a_model
from gatewise.cli.terminal import say
from gatewise.errors import InputError
from gatewise.outputs import check_output


def export(
    model: Annotated[Path, Argument(metavar="MODEL", help="A saved model, or an ONNX file.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Ends in .onnx, .safetensors or .o.")
    ],
    target: Annotated[
        str | None, Option(metavar="TRIPLE", help="Write an object file, such as for aarch64-linux-gnu.")
    ] = None,
    cpu: Annotated[
        str | None, Option(metavar="NAME", help="LLVM's name, or native.", show_default="any of the target")
    ] = None,
    prefix: Annotated[
        str | None, Option(metavar="NAME", help="Starts each name in C.", show_default="the file's name")
    ] = None,
    precision: Annotated[str, Option(metavar="float32|int8", help="Of an object's matrices.")] = "float32",
) -> None:
    """Write a model as ONNX, or as an object file with a C header."""
    from gatewise.api.sources import as_model, save

    check_output(output, [model])
    if target is not None:
        from gatewise.export.objects import write_object

        header = write_object(as_model(model), output, target, cpu or "", prefix, precision, [model])
        say(f"wrote {output} and {header}")
        return
    if cpu is not None or prefix is not None or precision != "float32":
        raise InputError("--cpu, --prefix and --precision are for an object file; name its --target")
    if output.suffix.lower() not in (".onnx", ".safetensors"):
        raise InputError(f"{output} should end in .onnx or .safetensors; an object file needs --target")
    if output.suffix.lower() == ".safetensors":
        check_replaces_only_a_model(output)
    save(model, output)
    say(f"wrote {output}")
