"""The layout of scratch memory, for every kind of kernel. Sizes and offsets count floats."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gatewise.backends.cpu.target import KernelConfig, round_up
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import plan_body
from gatewise.graph.planning.schedule import Call, Loop, Schedule, Scope


class Region(NamedTuple):
    offset: int
    stride: int


class Arena:
    def __init__(self, config: KernelConfig) -> None:
        self.config, self.size = config, 0
        # A small processor has no cache lines, and no memory to spare.
        self.line = config.line if config.lanes > 1 else 1

    def take(self, width: int, count: int = 1, *, spread: bool = False) -> Region:
        """Room for `count` rows, each on cache lines of its own."""
        stride = round_up(width, self.line)
        # Rows an odd number of lines apart fall into different cache sets.
        if spread and stride % (4 * self.line) == 0:
            stride += self.line
        region = Region(self.size, stride)
        self.size += stride * count
        return region

    def floats(self, node: Node) -> int:
        """What one row of a stored node takes. A LOOP's is the scratch of its body."""
        return body_memory(node, self.config).size if node.op is Op.LOOP else node.size

    def take_buffers(self, scopes: Mapping[Node, Scope], rows: Mapping[Scope, int]) -> dict[Node, Region]:
        """Room for those stored nodes whose scope is in `rows`, which has the rows that it takes."""
        return {
            node: self.take(self.floats(node), rows[scope], spread=rows[scope] > 1)
            for node, scope in scopes.items()
            if scope in rows
        }

    def take_in_turn(self, schedule: Schedule) -> dict[Node, Region]:
        """Room for one row of each stored node, which a later node takes over once it has been read."""
        first: dict[Node, int] = {}
        last: dict[Node, int] = {}
        # The products of a stage may run in any order.
        stages = [stage for own in schedule.stages.values() for stage in own]
        moments: list[Sequence[Loop | Call]] = []
        for stage in stages:
            moments += [[item] for item in stage.loops]
            moments.append(stage.products)
        for time, items in enumerate(moments):
            for node in (node.base for item in items for node in (*item.loaded, *item.targets)):
                if node in schedule.buffers:
                    first.setdefault(node, time)
                    last[node] = time
        regions: dict[Node, Region] = {}
        start, live = self.size, list[Node]()
        for node, time in first.items():
            live = sorted((other for other in live if last[other] >= time), key=regions.__getitem__)
            offset, size = start, round_up(self.floats(node), self.line)
            for other in live:
                if regions[other].offset - offset >= size:
                    break
                offset = sum(regions[other])
            regions[node], self.size = Region(offset, size), max(self.size, offset + size)
            live.append(node)
        return regions


class BodyMemory(NamedTuple):
    """`offsets` has the stored nodes of a LOOP's body, its states and their NEXT_STATE leaves."""

    schedule: Schedule
    offsets: dict[Node, int]
    size: int


@lru_cache(maxsize=256)
def body_memory(node: Node, config: KernelConfig) -> BodyMemory:
    body, arena = node.body, Arena(config)
    schedule, offsets = plan_body(body), {}
    for index, state in enumerate(body.arguments[body.sequences :][: body.states]):
        following = leaf(Op.NEXT_STATE, index, state.shape)
        offsets[state] = offsets[following] = arena.take(state.size).offset
        if not schedule.can_overwrite(state, following):
            offsets[following] = arena.take(state.size).offset
    offsets |= {stored: region.offset for stored, region in arena.take_in_turn(schedule).items()}
    return BodyMemory(schedule, offsets, arena.size)
