"""Element-wise operations as Triton source. Each saturates exactly and passes NaN on."""

from collections.abc import Callable

from gatewise.backends.triton.source import Source
from gatewise.graph.ops import Op


def _tanh(source: Source, x: str) -> str:
    # Near 0, 1 - exp(-2x) cancels. Below 1/4 the series is exact to float32.
    square = source.let(f"{x} * {x}")
    series = source.let(f"-1 / 3 + {square} * (2 / 15 + {square} * (-17 / 315 + {square} * (62 / 2835)))")
    decay = source.let(f"tl.exp(tl.abs({x}) * -2.0)")
    far = source.let(f"(1.0 - {decay}) / (1.0 + {decay}) * tl.where({x} < 0, -1.0, 1.0)")
    return f"tl.where({square} < 0.0625, {x} + {x} * {square} * {series}, {far})"


def _softplus(source: Source, x: str) -> str:
    # log(1 + e) times e / ((1 + e) - 1), which undoes the rounding of the sum.
    small = source.let(f"tl.exp(tl.abs({x}) * -1.0)")
    total = source.let(f"1.0 + {small}")
    rest = source.let(f"tl.where({total} == 1.0, {small}, tl.log({total}) * ({small} / ({total} - 1.0)))")
    return f"tl.where({x} > 0, {x}, 0.0) + {rest}"


def _round(source: Source, x: str) -> str:
    below = source.let(f"tl.floor({x})")
    rest, is_odd = source.let(f"{x} - {below}"), source.let(f"tl.floor({below} * 0.5) * 2.0 < {below}")
    return f"tl.where(({rest} > 0.5) | (({rest} == 0.5) & {is_odd}), {below} + 1.0, {below})"


def _plain(template: str) -> Callable[..., str]:
    return lambda source, *args: template.format(*args)


# (the source so far, *the arguments' names) -> an expression
OPERATIONS: dict[Op, Callable[..., str]] = {
    Op.ADD: _plain("{} + {}"),
    Op.SUB: _plain("{} - {}"),
    Op.MUL: _plain("{} * {}"),
    Op.DIV: _plain("{} / {}"),
    Op.NEG: _plain("{} * -1.0"),
    Op.EXP: _plain("tl.exp({})"),
    Op.LOG: _plain("tl.log({})"),
    Op.SQRT: _plain("tl.sqrt_rn({})"),
    Op.SIGMOID: _plain("1.0 / (1.0 + tl.exp({} * -1.0))"),
    Op.TANH: _tanh,
    Op.SOFTPLUS: _softplus,
    Op.MAXIMUM: _plain("tl.maximum({}, {}, tl.PropagateNan.ALL)"),
    Op.LESS: _plain("({} < {}).to(tl.float32)"),
    Op.LESS_EQUAL: _plain("({} <= {}).to(tl.float32)"),
    Op.EQUAL: _plain("({} == {}).to(tl.float32)"),
    # Not `!= 0`: NaN counts as true, whichever way a version of Triton compares it.
    Op.WHERE: _plain("tl.where({0} == 0, {2}, {1})"),
    Op.COPY: _plain("{}"),
    Op.DETACH: _plain("{}"),
    Op.ERF: _plain("tl.erf({})"),
    Op.SIN: _plain("tl.sin({})"),
    Op.COS: _plain("tl.cos({})"),
    Op.ROUND: _round,
}
