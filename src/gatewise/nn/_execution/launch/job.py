"""What a back end is asked to do, and the protocol by which it does it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gatewise.graph.node import Node
from gatewise.graph.ops import PER_SEQUENCE, Op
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
    # The step's dynamic length, if it has one.
    length: int = 0
    # Whether a single direction runs from each row's end.
    reverse: bool = False

    def copies(self, node: Node) -> int:
        """How many values of an input or a parameter its tensor holds."""
        return (
            1 if node.op is Op.PARAMETER else self.batch.rows if node.op in PER_SEQUENCE else self.batch.slots
        )


class Launch(Protocol):
    """A job that a back end is ready to run."""

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        """The job's results, differentiable. `checked` vouches that tensors like these have passed before."""
