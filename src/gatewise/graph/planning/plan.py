"""The forward and backward passes of a lowered step, as schedules that read and write leaves.

Each leaf is numbered by its position in the step:

| Leaf | Holds |
|---|---|
| INPUT, FLAG, STATIC, MASK, PARAMETER, OUTPUT | the caller's tensors |
| OUTPUT_GRADIENT, INPUT_GRADIENT | their gradients |
| STATE, NEXT_STATE | the state before and after this step |
| CARRY, NEXT_CARRY | the gradient of the state after and before this step |
| SAVED | a value that forward keeps for backward |
| RUNNING_SUM | an element-wise gradient of a parameter, summed over row-steps |
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gatewise.graph import build, views
from gatewise.graph.node import Body, Node, leaf, make, walk
from gatewise.graph.ops import REDUCTIONS, Op
from gatewise.graph.passes.recurrences import state_groups
from gatewise.graph.planning.gradient import Factors, differentiate
from gatewise.graph.planning.schedule import Mode, Phase, Schedule, Write, schedule
from gatewise.graph.step import Step
from gatewise.graph.strides import Strided, compose, squeezed

# The matrix routines write whole vectors, of at most so many floats.
_WIDEST_VECTOR = 16


@dataclass(frozen=True)
class Plan:
    step: Step
    schedule: Schedule
    saved: tuple[Node, ...] = ()
    wanted: tuple[Node, ...] = ()
    # For each parameter with a gradient: its running sum, and the other terms that add to it.
    sums: dict[Node, Node] = field(default_factory=dict)
    weight_gradient_factors: dict[Node, list[Factors]] = field(default_factory=dict)


def _targets(op: Op, values: Iterable[Node]) -> dict[Node, Node]:
    return {leaf(op, index, value.shape): value for index, value in enumerate(values)}


def matrix_strides(operand: Node, rows: int, groups: int) -> Strided:
    """Where an operand of a product lies, as (rows, groups, columns)."""
    found = compose(Strided.dense((rows, groups, operand.size // (rows * groups))), operand.strided)
    assert found is not None
    return found


class _Legaliser:
    """Rewrites what the code generators could not run as it is. With `routines`, products call those."""

    def __init__(self, replacements: dict[Node, Node], *, routines: bool) -> None:
        self.new, self.routines = dict(replacements), routines

    def __call__(self, node: Node) -> Node:
        for below in walk([node], stop=self.new.__contains__):
            if below not in self.new:
                args = tuple(self.new[arg] for arg in below.args)
                self.new[below] = self._legal(below if args == below.args else build.rebuilt(below, args))
        return self.new[node]

    def operand(self, node: Node, rows: int, groups: int) -> Node:
        """An operand of a product, copied if need be to where its rows lie in one piece and evenly spaced."""
        found = compose(Strided.dense((rows, groups, node.size // (rows * groups))), node.strided)
        is_ours = node.base.args or node.base.op in (Op.STATE, Op.SAVED, Op.ARGUMENT)
        if found is None or node.op is Op.CONSTANT:
            return views.copy(node)
        is_legal = not (self.routines or rows * groups == 1) or found.strides[2] == 1 or found.shape[2] == 1
        return node if is_legal and (is_ours or not self.routines) else views.copy(node)

    def _legal(self, node: Node) -> Node:
        if node.op is Op.CUSTOM_GRADIENT:
            return node.args[0]
        if node.op in REDUCTIONS and len(node.axes) > 1 and node.axes[-1] == node.args[0].rank - 1:
            # A loop reduces either across its vectors or within them.
            return build.reduce(node.op, build.reduce(node.op, node.args[0], node.axes[:-1]), [-1])
        if node.op in (Op.GATHER, Op.SCATTER_ROWS, Op.CUMSUM):
            args = [views.copy(arg) if arg.op is Op.CONSTANT else arg for arg in node.args]
            return make(node.op, tuple(args), node.shape)
        return self._product(node) if node.op is Op.PRODUCT else node

    def _product(self, node: Node) -> Node:
        (x, weight, *addend), product = node.args, node.product
        rows, groups, _, width, _ = product
        x = self.operand(x, rows, groups)
        own = [arg for arg in addend if arg.op is Op.PARAMETER and arg.rank == node.rank - (rows > 1)]
        if product.is_plain:
            own = own or [self.operand(arg, 1, 1) for arg in addend]
        padded = width + -width % _WIDEST_VECTOR if self.routines and not product.is_plain else width
        result = make(Op.PRODUCT, (x, weight, *own), squeezed((rows, groups, padded)), product)
        result = views.view(result, Strided.dense((rows, groups, padded)).sliced(2, 0, width).squeezed())
        return build.apply(Op.ADD, result, *addend) if addend and not own else result

    def writes(self, targets: dict[Node, Node], mode: Mode = Mode.SET) -> list[Write]:
        """A value that is joined from pieces is written piece by piece."""
        found = []
        for target, value in targets.items():
            value = views.squeeze(self(value))
            value = value.base if value.strided.is_reshape_of(value.base.size) else value
            if value.op is Op.CONCAT or (
                value.op is Op.SCATTER and (mode is Mode.ADD or not value.placements.accumulate)
            ):
                found += [Write(piece, target, positions, mode) for positions, piece in views.pieces(value)]
            else:
                found.append(Write(value, target, Strided.dense(value.shape), mode))
        return found


def _state_phases(step: Step, groups: Iterable[Sequence[Node]]) -> dict[Node, int]:
    phases: dict[Node, int] = {}
    for number, group in enumerate(groups):
        for state in group:
            following = leaf(Op.NEXT_STATE, step.states.index(state), state.shape)
            phases[state] = phases[following] = Phase.FORWARD + number * Phase.AFTER
    return phases


def _from_saved(saved: Sequence[Node]) -> dict[Node, Node]:
    return {value: views.reshape(target, value.shape) for target, value in _targets(Op.SAVED, saved).items()}


def plan_forward(step: Step, saved: tuple[Node, ...] = ()) -> Plan:
    targets = (
        _targets(Op.OUTPUT, step.outputs) | _targets(Op.NEXT_STATE, step.updates) | _targets(Op.SAVED, saved)
    )
    writes = _Legaliser({}, routines=True).writes(targets)
    return Plan(step, schedule(writes, _state_phases(step, [step.states])), saved)


def plan_stream(step: Step, block: Literal["one", "many"]) -> Plan:
    """For blocks of one row-step, or of many. Those go through each recurrence before they start the next."""
    targets = _targets(Op.OUTPUT, step.outputs) | _targets(Op.NEXT_STATE, step.updates)
    writes = _Legaliser({}, routines=False).writes(targets)
    if block == "one":
        return Plan(step, _in_one_phase(writes))
    # Threads can share what is postponed, such as gathering a convolution's window.
    postponed = Op.PRODUCT, Op.CONCAT, Op.COPY, Op.LOOP
    return Plan(step, schedule(writes, _state_phases(step, state_groups(step)), postponed=postponed))


def plan_body(body: Body) -> Schedule:
    """One step of a LOOP."""
    targets = _targets(Op.OUTPUT, body.results[: body.outputs]) | _targets(
        Op.NEXT_STATE, body.results[body.outputs :]
    )
    return _in_one_phase(_Legaliser({}, routines=False).writes(targets))


def _in_one_phase(writes: Sequence[Write]) -> Schedule:
    return schedule(writes, {write.target: Phase.BEFORE for write in writes})


def plan_backward(
    step: Step, saved: tuple[Node, ...], wanted: Sequence[Node], added: Iterable[Node] = ()
) -> Plan:
    """Replay the states of a block from `saved`, then go back through it for the `wanted` gradients.

    Those of STATIC inputs, and of the `added` ones, are added to what their tensors hold.
    """
    gradient = differentiate(step, wanted)
    # A carry is gone once its step is over. A copy costs nothing in registers, and is stored if needed later.
    carries = _targets(Op.CARRY, step.states)
    legal = _Legaliser(_from_saved(saved) | {carry: views.copy(carry) for carry in carries}, routines=True)
    next_carries = _targets(Op.NEXT_CARRY, gradient.states)
    phases = _state_phases(step, [step.states]) | dict.fromkeys(
        [*carries, *next_carries], int(Phase.BACKWARD)
    )
    writes = legal.writes(_targets(Op.NEXT_STATE, step.updates) | next_carries)
    for node, value in gradient.inputs.items():
        target = leaf(Op.INPUT_GRADIENT, step.inputs.index(node), node.shape)
        if node.op is Op.STATIC:
            # Within a step, no two threads have the same row.
            phases[target] = Phase.BACKWARD
        writes += legal.writes(
            {target: value}, Mode.ADD if node.op is Op.STATIC or node in added else Mode.SET
        )
    # Parameters with the same gradient, like an LSTM's two biases, share one sum.
    running = _targets(Op.RUNNING_SUM, dict.fromkeys(gradient.sums.values()))
    writes += legal.writes(running, Mode.ADD)
    sum_of = {value: target for target, value in running.items()}

    def in_memory(term: Factors) -> Factors:
        rows, groups = term.product[:2] if term.product else (1, 1)
        left, right = (legal.operand(legal(node), rows, groups) for node in term[:2])
        return Factors(left, right, term.product)

    factors = {
        weight: list(map(in_memory, terms)) for weight, terms in gradient.weight_gradient_factors.items()
    }
    kept = [node for terms in factors.values() for term in terms for node in term[:2]]
    sums = {parameter: sum_of[value] for parameter, value in gradient.sums.items()}
    return Plan(step, schedule(writes, phases, kept), saved, tuple(wanted), sums, factors)
