"""How a batch is shared among threads. The rules know sizes and caches, never a cell or a benchmark."""

from array import array
from bisect import bisect_left
from itertools import accumulate, pairwise
from struct import Struct
from typing import NamedTuple

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.sequence.arguments import WORDS_PER_STEP, Header
from gatewise.backends.cpu.target import KernelConfig, round_up

# Multiply-adds that repay waking one more thread.
_WORK_PER_THREAD = 200_000
# Multiply-adds that a member must have between two barriers.
_WORK_PER_BARRIER = 30_000
_MANY_USES = 32
_pack_header = Struct(f"{8 * Header.TOGETHER}x{Header.SCRATCH - Header.TOGETHER}Q").pack


class Costs(NamedTuple):
    """What a step asks for, in floats and multiply-adds for each row-step."""

    work: int
    matrices: int
    recurrent_matrices: int
    recurrent_work: int
    block: int
    saved_width: int
    state_width: int
    length: int


class Partition:
    """Groups of rows for each direction, cut into chunks; and the header words that describe them."""

    def __init__(
        self,
        batch: Batch,
        directions: int,
        threads: int,
        costs: Costs,
        config: KernelConfig,
        reverse: bool = False,
    ) -> None:
        lengths, block, rows = batch.ranked_lengths, costs.block, batch.rows
        # A short call is bound by reading the weights, which takes as long as a few row-steps do.
        work = directions * (batch.row_steps * costs.work + 4 * costs.matrices)
        members, groups, together, bounds = min(threads, work // _WORK_PER_THREAD) or 1, 1, False, [0, rows]
        if members > 1:
            running = rows if lengths[-1] else lengths.index(0)
            groups = min(running, members if members % directions else members // directions)
            together = _better_together(batch, directions, members, groups, costs, config)
            groups = 1 if together else groups
            members = members if together else min(members, groups * directions)
            bounds = _balanced(lengths, running, groups) if groups > 1 else bounds
        self.members, self.length = members, costs.length
        self.workers, self.threads_per_group = groups * directions, members if together else 1
        self.step_table_bytes = members * (batch.steps + 1) * WORDS_PER_STEP * 8

        # Each block saves its first state, so a block should span several steps.
        most_rows, line = block // min(3, batch.steps), config.line
        chunk_table: list[int] = []
        group_table, saved = [0], 0
        for low, high in pairwise(bounds):
            size = high - low
            if size > most_rows:
                size = min(block, round_up(-(-size // -(-size // most_rows)), config.tile_rows))
            for first in range(low, high, size):
                count = min(size, high - first)
                row_steps = sum(lengths[first : first + count])
                chunk_table += (first, count, row_steps, saved)
                checkpoints = (row_steps - 1) // block * count if row_steps else 0
                saved -= -(row_steps * costs.saved_width + checkpoints * costs.state_width) // line * line
            group_table.append(len(chunk_table) // 4)
        self.saved_floats = directions * saved + line

        self._tables = array("q", group_table + chunk_table + batch.ranked_rows + lengths)
        start, words = self._tables.buffer_info()
        end = start + 8 * words
        addresses = (start, start + 8 * len(group_table), end - 16 * rows, end - 8 * rows)
        self.header = _pack_header(
            together,
            members,
            directions,
            groups,
            saved,
            rows,
            *batch.strides,
            *addresses,
            costs.length,
            reverse,
        )


def _better_together(
    batch: Batch, directions: int, threads: int, groups: int, costs: Costs, config: KernelConfig
) -> bool:
    """Whether to split each step's units, at the price of barriers, rather than the rows."""
    rows = batch.row_steps / batch.steps
    if rows * costs.recurrent_work < threads * _WORK_PER_BARRIER:
        return False
    if groups * directions < threads:
        return True
    # A convolution uses each weight on many pixels of one row.
    if groups == 1 or costs.recurrent_work >= _MANY_USES * costs.recurrent_matrices:
        return False
    # Alone, each thread packs all the weights, and reads them at every step for its own few rows.
    # Narrower vectors ask for them more slowly, and so mind the next cache less.
    room = config.target.l2_bytes * 64 // config.target.vector_bytes
    if config.target.vector_bytes < 64 and rows >= 4 * groups:
        # With several rows to use each weight on, the shared cache keeps up, for as many copies as it holds.
        room = max(room, 8 * room // (groups * directions))
    outgrows_cache = config.slots(costs.recurrent_matrices) * config.itemsize > room
    return outgrows_cache or batch.row_steps < 64 * groups or rows < 3 * groups


def _balanced(lengths: list[int], running: int, groups: int) -> list[int]:
    """Row boundaries that give the groups equal row_steps, and each at least one."""
    bounds, before = [0], [0, *accumulate(lengths)]
    for group in range(1, groups):
        goal = before[-1] * group / groups
        above = bisect_left(before, goal)
        nearest = above - (goal - before[above - 1] < before[above] - goal)
        bounds.append(min(max(nearest, bounds[-1] + 1), running - groups + group))
    return [*bounds, len(before) - 1]
