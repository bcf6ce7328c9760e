"""The public `Stream`."""

from typing import Any

from gatewise.api.sources import as_model
from gatewise.runtime.stream import ModelStream


class Stream(ModelStream):
    """y = gatewise.Stream([lstm, linear]).step(frame)

    Runs a network frame by frame, as one compiled call a step. NumPy in, NumPy out.

    - `source` is a module (ours or torch's), a list of modules run in order, the path of a saved or ONNX
      model, a `Model`, or another `Stream`. Streams of one `Model` share its weights; a module's are copied.
    - `batch` is the number of independent streams.
    - `precision="int8"` rounds the matrices to 8 bits.
    - `input_size` is the features in a frame, for a module whose layers do not show it.

    Threads may step different streams, or different `rows` of one, at the same time.
    """

    __module__ = "gatewise"

    def __init__(
        self, source: Any, batch: int = 1, *, precision: str | None = None, input_size: int | None = None
    ) -> None:
        inherited = source.precision if isinstance(source, ModelStream) else "float32"
        super().__init__(
            as_model(source, input_size), batch, precision=inherited if precision is None else precision
        )
