"""The block of 64-bit words through which Python calls a kernel.

After the header come addresses. A job's tensors are the initial states, then for each direction its inputs
and parameters; its results are the outputs, then the final states.

- Forward: the results, then the tensors.
- Backward: the gradients of the results, the tensors, their gradients, then the stride of each output's
  gradient.

States are (directions, rows, size), outputs (positions, directions * size), inputs (positions, size) or
(rows, size), all contiguous. A null initial state or final gradient stands for the cell's own initial value
or for zeros; a null gradient of an initial state is not written.
"""

from enum import IntEnum, auto

WORDS_PER_STEP = 2


class Pass(IntEnum):
    INFERENCE = auto()
    TRAINING = auto()  # forward, saving what backward needs
    BACKWARD = auto()


class Header(IntEnum):
    COUNTER = 0  # the barrier's, zero at the start, and alone on its cache line
    # From here to the tables, the words are the same for all calls on one partition of a batch.
    TOGETHER = 8  # whether all members share each step, or each has rows of its own
    MEMBERS = auto()
    DIRECTIONS = auto()
    GROUPS = auto()
    SAVED_FLOATS = auto()  # for one direction
    ROWS = auto()
    STEP_STRIDE = auto()  # the `strides` of a `Batch`
    ROW_STRIDE = auto()
    GROUP_TABLE = auto()  # the first chunk of each group, and the number of chunks
    CHUNK_TABLE = auto()  # for each chunk: first row, rows, row-steps, and where its saved values start
    ORDER = auto()  # the `ranked_rows` of a `Batch`
    LENGTHS = auto()  # its `ranked_lengths`
    LENGTH = auto()  # the step's dynamic length
    REVERSE = auto()  # whether a single direction is the reverse one
    SCRATCH = auto()
    STEP_TABLES = auto()  # scratch: for each member, `WORDS_PER_STEP` for each step and for one more
    SAVED = auto()
    END = auto()
