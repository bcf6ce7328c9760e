"""The scheduler on its own: the phase of each piece of work, what is fused, and what goes to memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatewise.cells import CELLS
from gatewise.graph import build, views
from gatewise.graph.node import leaf
from gatewise.graph.ops import Op
from gatewise.graph.passes.lowering import lower
from gatewise.graph.planning.plan import plan_backward, plan_forward
from gatewise.graph.planning.saving import choose_saved
from gatewise.graph.planning.schedule import Call, Loop, Phase, Scope, Write, is_stepwise, schedule
from gatewise.graph.step import Step
from gatewise.nn._execution.options import step_for

X, H = leaf(Op.INPUT, "x", [4]), leaf(Op.STATE, "h", [4])
NEXT, OUTPUT = leaf(Op.NEXT_STATE, 0, [4]), leaf(Op.OUTPUT, 0, [4])
WEIGHT = leaf(Op.PARAMETER, 0, [4, 4])


def product(node):
    """As lowering writes `WEIGHT @ node`."""
    state = leaf(Op.STATE, "any", [4])
    lowered = lower(Step((X,), (state,), (WEIGHT,), (), (build.linear(state, WEIGHT),), (0.0,))).step
    return build.substitute(lowered.updates, {state: node})[0]


def scheduled(new_state, output=None):
    values = {NEXT: new_state, OUTPUT: new_state if output is None else output}
    writes = [Write(value, target, target.strided) for target, value in values.items()]
    return schedule(writes, {H: Phase.FORWARD, NEXT: Phase.FORWARD})


def outline(found, phase):
    """Each product as "product", and each loop as the names of its operations."""
    return [
        item.node.op.value if isinstance(item, Call) else sorted(node.op.value for node in item.nodes)
        for item in found.items(phase)
    ]


def add(a, b):
    return build.apply(Op.ADD, a, b)


def test_only_what_the_next_state_waits_for_runs_step_by_step():
    read, recurrent = product(X), product(H)
    new = build.apply(Op.TANH, add(read, recurrent))
    found = scheduled(new, product(new))
    assert outline(found, Phase.BEFORE) == ["product"]
    assert outline(found, Phase.FORWARD) == ["product", ["add", "tanh"]]
    assert outline(found, Phase.AFTER) == ["product", []]
    assert [found.buffers[node] for node in (read, recurrent, new)] == [Scope.BLOCK, Scope.STEP, Scope.BLOCK]


def test_a_chain_of_element_wise_operations_is_one_loop_without_memory():
    found = scheduled(build.apply(Op.TANH, add(build.apply(Op.MUL, build.apply(Op.SIGMOID, X), H), X)))
    assert [len(list(found.items(phase))) for phase in Phase] == [0, 1, 0, 0]
    assert found.buffers == {}


def test_independent_products_share_a_stage_and_dependent_ones_do_not():
    side_by_side = scheduled(add(product(H), product(views.flip(H, 0))))
    chained = scheduled(build.apply(Op.TANH, product(product(H))))
    assert [len(stage.products) for stage in side_by_side.stages[Phase.FORWARD]] == [2, 0]
    assert [len(stage.products) for stage in chained.stages[Phase.FORWARD]] == [1, 1, 0]


@pytest.mark.parametrize(("op", "is_stored"), [(Op.EXP, True), (Op.NEG, False)])
def test_a_value_that_two_loops_share_is_stored_only_if_it_is_costly(op, is_stored):
    shared = build.apply(op, H)
    total = build.reduce(Op.SUM, shared, [0])
    found = scheduled(build.apply(Op.DIV, shared, total))
    assert found.buffers == dict.fromkeys([total, shared] if is_stored else [total], Scope.ROW)
    assert sum(shared in loop.nodes for loop in found.items()) == (1 if is_stored else 2)


def test_a_state_is_overwritten_only_where_no_element_is_read_afterwards():
    assert scheduled(add(H, X)).can_overwrite(H, NEXT)
    assert not scheduled(add(views.flip(H, 0), X)).can_overwrite(H, NEXT)
    new = add(H, X)
    assert not scheduled(new, add(H, build.reduce(Op.SUM, new, [0]))).can_overwrite(H, NEXT)


def test_the_lstm_is_planned_as_the_manual_tells():
    step = lower(step_for(CELLS["lstm"].trace(32, 64), ())).step
    saved = choose_saved(step)
    assert sorted(node.op.value for node in saved) == ["sigmoid", "sigmoid", "sigmoid", "tanh"]
    forward, backward = plan_forward(step), plan_backward(step, saved, step.inputs + step.parameters)
    kinds = [
        [" ".join(type(item).__name__ for item in plan.schedule.items(phase)) for phase in Phase]
        for plan in (forward, backward)
    ]
    assert kinds == [["Loop Call", "Call Loop", "", ""], ["Loop", "Loop", "Loop Call", "Call Loop"]]


def assert_sound(found):
    """Every value is computed before it is read, and its memory lasts until then."""
    written = {}
    for phase, stages in found.stages.items():
        for number, stage in enumerate(stages):
            for item in (*stage.loops, *stage.products):
                for node in (node.base for node in item.loaded if node.base.args):
                    first_phase, first_number = written[node]
                    is_lasting = first_phase != phase or (first_number != number and not is_stepwise(phase))
                    least = Scope.BLOCK if is_lasting else Scope.STEP if first_number != number else Scope.ROW
                    assert found.buffers[node] >= least
                if isinstance(item, Loop):
                    assert all(
                        arg not in item.nodes[at:] for at, node in enumerate(item.nodes) for arg in node.args
                    )
                written = dict.fromkeys(item.targets, (phase, number)) | written
    return written


@pytest.mark.parametrize("cell", CELLS)
def test_both_passes_of_each_cell_are_sound(cell):
    step = lower(step_for(CELLS[cell].trace(3, 5), ())).step
    saved = choose_saved(step)
    for plan in (plan_forward(step, saved), plan_backward(step, saved, step.inputs + step.parameters)):
        written = assert_sound(plan.schedule)
        assert sum(node.op is Op.NEXT_STATE for node in written) == len(step.states)


RULES = [
    add,
    lambda a, b: build.apply(Op.MUL, a, build.apply(Op.TANH, b)),
    lambda a, b: add(product(a), b),
    lambda a, b: add(a, build.reduce(Op.MAX, b, [0])),
    lambda a, b: add(views.flip(a, 0), b),
    lambda a, b: build.apply(Op.EXP, views.concat([views.narrow(a, 0, 2, 2), views.narrow(b, 0, 0, 2)])),
]


@given(
    st.lists(
        st.tuples(st.sampled_from(RULES), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=12
    )
)
def test_any_graph_is_scheduled_soundly(choices):
    values = [X, H]
    for rule, first, second in choices:
        values.append(rule(values[first % len(values)], values[second % len(values)]))
    written = assert_sound(scheduled(add(values[-2], H), values[-1]))
    assert written[NEXT][0] == Phase.FORWARD
    assert OUTPUT in written
