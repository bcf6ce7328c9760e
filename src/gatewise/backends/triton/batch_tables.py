"""A batch as the tables that kernels read."""

from functools import lru_cache

import numpy as np
import torch

from gatewise.backends.batch import Batch


class BatchTables:
    """Row-steps are numbered step by step: step t of the r-th longest row is `starts[t] + r`."""

    def __init__(self, batch: Batch, reverse: tuple[bool, ...], device: torch.device) -> None:
        self.rows, self.count, self.slots, self.directions = (
            batch.rows,
            batch.row_steps,
            batch.slots,
            len(reverse),
        )
        sizes, lengths, order = (np.asarray(table) for table in (batch.sizes, batch.lengths, batch.order))
        starts = batch.starts
        # The first row-step and the number of rows of each step.
        self.steps: list[tuple[int, int]] = list(zip(starts.tolist(), sizes[:-1].tolist(), strict=False))
        step, row = batch.grid
        rows, unsorted = np.arange(self.rows), order.argsort()
        tables = [
            lengths,
            starts,
            np.where(step + 1 < lengths[row], starts[step + 1], self.count) + row,
            np.stack([batch.positions(reverse=side) for side in reverse], 1).ravel(),
            order[row],
            unsorted,
            (np.where(lengths > 0, 0, self.count) + rows)[unsorted],
            (lengths % 2 * self.rows + rows)[unsorted],
        ]
        # One copy to the device. Even sizes keep each table on 16 bytes, which Triton compiles for.
        whole = torch.from_numpy(np.concatenate([np.pad(table, (0, len(table) % 2)) for table in tables]))
        parts = whole.to(device).split([len(table) + len(table) % 2 for table in tables])
        *self.arguments, unsorted_rows, starting, ending = parts
        # For each of the caller's rows: its rank, the slot of its first state in a history, and
        # that of its last state where there are two slots a row.
        self.unsorted, self.starting, self.ending = (
            part[: self.rows] for part in (unsorted_rows, starting, ending)
        )


@lru_cache(maxsize=8)
def _cached(batch: Batch, reverse: tuple[bool, ...], device: torch.device, stream: object) -> BatchTables:
    return BatchTables(batch, reverse, device)


def batch_tables(batch: Batch, reverse: tuple[bool, ...], device: torch.device) -> BatchTables:
    """`reverse` has a flag for each direction."""
    # torch hands freed memory out again without waiting for streams other than the one that took it.
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return _cached(batch, reverse, device, stream)
