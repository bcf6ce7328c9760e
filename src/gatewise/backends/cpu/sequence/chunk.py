"""Code that takes one chunk of rows through time, forwards and backwards.

Rows are sorted by length, so the rows still running at a step are always the first ones. The reverse
direction differs only in where its row-steps lie: each row starts from its own last step.
"""

from collections.abc import Callable, Sequence

from gatewise.backends.cpu.codegen.builder import Index, Pointer, Rows, Value, Variable
from gatewise.backends.cpu.sequence.arguments import Header
from gatewise.backends.cpu.sequence.positions import Positions
from gatewise.backends.cpu.sequence.worker import Worker
from gatewise.graph.node import Node
from gatewise.graph.planning.schedule import Phase


class Chunk:
    def __init__(
        self, worker: Worker, header: Pointer, positions: Positions, index: Value, direction: Value
    ) -> None:
        self.worker, self.code, self.group, self.memory = worker, worker.code, worker.group, worker.memory
        self.states, self.direction = worker.plan.step.states, direction
        self.is_forward = (direction + header.word(Header.REVERSE)).equals(0)
        entry = header.address(Header.CHUNK_TABLE).words(4 * index)
        self.first, self.rows, self.row_steps, saved = (entry.word(field) for field in range(4))
        self.saved = header.address(Header.SAVED) + (direction * header.word(Header.SAVED_FLOATS) + saved)
        self.positions = positions
        self.order, self.lengths = positions.order.words(self.first), positions.lengths.words(self.first)
        self.batch_rows, self.steps = header.word(Header.ROWS), self.lengths.word(0)

    def _running(self, step: Index) -> Value:
        return (self.positions.running(step) - self.first).at_least(0).at_most(self.rows)

    def _list_positions(self, start: Value, stop: Value) -> None:
        row_step = self.code.variable(0)
        with self.code.loop(start, stop) as step, self.code.loop(0, self._running(step)) as row:
            time = self.is_forward.select(step, self.lengths.word(row) - 1 - step)
            self.worker.positions.words(row_step.get()).store(self.positions.position(time, self.first + row))
            self.worker.rows.words(row_step.get()).store(self.order.word(row))
            row_step.set(row_step.get() + 1)

    def _each_state(self, count: Value, body: Callable[[int, int, Index], None], start: Index = 0) -> None:
        """For those of this thread's share of `count` rows that are not before `start`."""
        with self.group.members() as member:
            low, high = self.group.share(member, count)
            with self.code.loop(low.at_least(start), high) as row:
                for index, state in enumerate(self.states):
                    body(index, state.size, row)

    def _callers(self, tensor: Pointer, size: int, row: Index) -> Pointer:
        return tensor + (self.direction * self.batch_rows + self.order.word(row)) * size

    def _read_states(
        self, tensors: Sequence[Pointer], absent: Sequence[float], to: Callable[[int], Rows]
    ) -> None:
        def read(index: int, size: int, row: Index) -> None:
            for missing in self.code.either(tensors[index].is_null()):
                source = absent[index] if missing else self._callers(tensors[index], size, row)
                self.code.move(size, to(index).at(row), source)

        self._each_state(self.rows, read)

    def _write_states(
        self, count: Value, tensors: Sequence[Pointer], of: Callable[[int], Rows], start: Index = 0
    ) -> None:
        def write(index: int, size: int, row: Index) -> None:
            with self.code.if_(tensors[index].is_null().equals(0)):
                self.code.move(size, self._callers(tensors[index], size, row), of(index).at(row))

        self._each_state(count, write, start)

    def _history(self, first: Index) -> Callable[[int], Rows]:
        return lambda index: self.worker.region(self.memory.history[index], first)

    def _checkpoint(self, block: Value) -> Callable[[int], Rows]:
        width = self.memory.state_width
        start = self.saved + (self.row_steps * self.memory.saved_width + (block - 1) * self.rows * width)
        return lambda index: Rows(start + self.memory.state_offsets[index], width)

    def _copy_states(self, count: Value, to: Callable[[int], Rows], of: Callable[[int], Rows]) -> None:
        self._each_state(
            count, lambda index, size, row: self.code.move(size, to(index).at(row), of(index).at(row))
        )

    def _hand_over(self, finals: Sequence[Pointer], first: Index, count: Value, step: Index) -> None:
        """Of `count` rows whose states this thread just wrote, give back those that end before `step`."""
        self._write_states(count, finals, self._history(first), self._running(step))

    def _advance(
        self, steps: tuple[Value, Value], done: Value, count: Value, finals: Sequence[Pointer]
    ) -> None:
        """Run a block of `count` row-steps forwards; `done` row-steps come before it."""
        self._list_positions(*steps)
        self.worker.saved = self.saved + done * self.memory.saved_width
        self.group.wait()
        self.worker.run_whole(Phase.BEFORE, count)
        row_step = self.code.variable(0)
        with self.code.loop(*steps) as step:
            first, rows = row_step.get(), self._running(step)
            self.worker.run(Phase.FORWARD, first, rows, step)
            if finals:
                self._hand_over(finals, first + rows, rows, step + 1)
            self.group.wait()
            row_step.set(first + rows)

    def forward(self, initial: Sequence[Pointer], finals: Sequence[Pointer], *, saving: bool) -> None:
        code, block = self.code, self.memory.block
        self._read_states(initial, self.worker.plan.step.initial, self._history(0))
        self._hand_over(finals, 0, self.rows, 0)
        step, row_step = code.variable(0), code.variable(0)
        with code.while_(lambda: step.get() < self.steps):
            start, done = step.get(), row_step.get()
            following = done // block + 1
            with code.while_(lambda: (step.get() < self.steps) & (row_step.get() < following * block)):
                row_step.set(row_step.get() + self._running(step.get()))
                step.set(step.get() + 1)
            count = row_step.get() - done
            self._advance((start, step.get()), done, count, finals)
            self.worker.run_whole(Phase.AFTER, count)
            running = self._running(step.get())
            if saving:
                self._copy_states(running, self._checkpoint(following), self._history(count))
            self._copy_states(running, self._history(0), self._history(count))

    def backward(
        self,
        initial: Sequence[Pointer],
        final_gradients: Sequence[Pointer],
        initial_gradients: Sequence[Pointer],
        gradients: dict[Node, Rows],
        fresh: Variable,
    ) -> None:
        """`fresh` holds until the first block has started the matrices' gradients."""
        code, worker, block = self.code, self.worker, self.memory.block
        # A row joins at its last step, which may have either parity.
        with code.loop(0, 2) as parity:
            self._read_states(
                final_gradients, [0.0] * len(self.states), lambda index: worker.carry(index, parity)
            )
        step, row_step = code.variable(self.steps), code.variable(self.row_steps)
        with code.while_(lambda: step.get() > 0):
            stop, end = step.get(), row_step.get()

            def earlier() -> Value:
                return row_step.get() - self._running((step.get() - 1).at_least(0))

            index = earlier() // block
            with code.while_(lambda: earlier() >= index * block):
                row_step.set(earlier())
                step.set(step.get() - 1)
            start, count = step.get(), end - row_step.get()
            with code.if_(index.equals(0)):
                self._read_states(initial, worker.plan.step.initial, self._history(0))
            with code.if_(index > 0):
                self._copy_states(self._running(start), self._history(0), self._checkpoint(index))
            self._advance((start, stop), row_step.get(), count, ())
            self._backward_steps((start, stop), count)
            worker.run_whole(Phase.AFTER, count)
            worker.add_weight_gradients(count, gradients, fresh.get())
            fresh.set(fresh.get() & 0)
            # Summing each block apart keeps the rounding error of long sequences small.
            with self.group.members() as member:
                for target, offset in self.memory.partial.items():
                    partial = worker.private(member) + offset
                    code.move(
                        target.size, worker.private(member) + self.memory.totals[target], partial, adding=True
                    )
                    code.move(target.size, partial, 0)
            self.group.wait()
        self._write_states(self.rows, initial_gradients, lambda index: worker.carry(index, 0))

    def _backward_steps(self, steps: tuple[Value, Value], count: Value) -> None:
        row_step = self.code.variable(count)
        with self.code.loop(*steps) as passed:
            step = steps[0] + steps[1] - 1 - passed
            rows = self._running(step)
            row_step.set(row_step.get() - rows)
            self.worker.run(Phase.BACKWARD, row_step.get(), rows, step)
            self.group.wait()
