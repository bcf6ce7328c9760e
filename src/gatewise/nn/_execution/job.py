"""What a back end is asked to do, and the protocol by which it does it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gatewise.graph.step import Step


class Job(NamedTuple):
    """One layer's run over a batch.

    Its tensors are listed flat: the initial states (or None), then for each direction the step's inputs and
    parameters. Its results are the step's outputs, directions side by side, then the final states.
    """

    step: Step
    # A `Batch`, or in a graph that is being compiled a `SymbolicBatch`.
    batch: Any
    directions: int
    # The whole shape of each state: (directions, rows, ...), or (rows, ...) for one direction.
    state_shapes: Sequence[tuple[int, ...]]
    # Whether products may round their factors to bfloat16.
    bfloat16: bool = False


class Launch(Protocol):
    """A job that a back end is ready to run."""

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        """The job's results, differentiable. `checked` vouches that tensors like these have passed before."""
