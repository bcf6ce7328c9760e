"""Code that finds where a batch's row-steps lie.

Each thread makes its own tables: Python would take longer.
"""

from gatewise.backends.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.sequence.arguments import WORDS_PER_STEP, Header


class Positions:
    def __init__(self, code: FunctionBuilder, header: Pointer, member: Value) -> None:
        self.order, self.lengths = header.address(Header.ORDER), header.address(Header.LENGTHS)
        self._row_stride, step_stride = header.word(Header.ROW_STRIDE), header.word(Header.STEP_STRIDE)
        self._is_packed, entries = step_stride.equals(0), self.lengths.word(0) + 1
        self._sizes = header.address(Header.STEP_TABLES).words(member * entries * WORDS_PER_STEP)
        self._starts = self._sizes.words(entries)

        running, start = code.variable(header.word(Header.ROWS)), code.variable(0)
        with code.loop(0, entries) as step:

            def shortest_has_ended() -> Value:
                return (running.get() > 0) & (self.lengths.word((running.get() - 1).at_least(0)) <= step)

            with code.while_(shortest_has_ended):
                running.set(running.get() - 1)
            self._sizes.words(step).store(running.get())
            self._starts.words(step).store(start.get())
            start.set(start.get() + self._is_packed.select(running.get(), step_stride))

    def running(self, step: Index) -> Value:
        """The rows that reach `step`."""
        return self._sizes.word(step)

    def position(self, step: Value, rank: Value) -> Value:
        return self._starts.word(step) + self._is_packed.select(
            rank, self.order.word(rank) * self._row_stride
        )
