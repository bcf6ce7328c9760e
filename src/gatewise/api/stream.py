"""The public `Stream`."""

from collections.abc import Mapping, Sequence
from typing import Any

from gatewise.api.sources import as_model
from gatewise.capture.roles import Roles
from gatewise.runtime.stream import ModelStream


class Stream(ModelStream):
    """A network that runs frame by frame, as one compiled call a step. NumPy goes in and comes out.

    Threads may step different streams, or different `rows` of one, at the same time.

    Args:
        source: A module (ours or torch's, scripted or not), a list of modules run in order, the path of a
            saved or ONNX model, a `Model`, or another `Stream`. Streams of one `Model` share its weights; a
            module's are copied.
        batch: The number of independent streams.
        example: The inputs of one call: a dict by name, or a tuple. `step` then takes arrays of those shapes,
            and returns the source's outputs in theirs. It needs no states; one that it has starts from there.
        state: Maps an input to the output that feeds it, by name or position.
        constants: Inputs that never change, by name.
        time_axis: For a network that is written for whole sequences: a number, or one for each input.
        precision: That of the matrices: "float32", "float16" or "int8".
        threads: How many may share a call, where that is faster.
        input_size: The features in a frame, for a module whose layers do not show it.

    Example:
        y = gatewise.Stream([lstm, linear]).step(frame)
        vad = gatewise.Stream("vad.onnx", example={"input": frame}, state={"state": "stateN"})
    """

    __module__ = "gatewise"

    def __init__(
        self,
        source: Any,
        batch: int = 1,
        *,
        example: Any = None,
        state: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        time_axis: int | Sequence[int | None] | Mapping[str, int | None] | None = None,
        precision: str | None = None,
        threads: int = 1,
        input_size: int | None = None,
    ) -> None:
        roles = Roles(example, state or {}, constants or {}, time_axis)
        inherited = source.precision if isinstance(source, ModelStream) else "float32"
        model = as_model(source, input_size, roles, batch if isinstance(batch, int) else 1)
        super().__init__(
            model, batch, precision=inherited if precision is None else precision, threads=threads
        )
