"""The primitive operations. Everything else, from softmax to convolution, is a function of these."""

from enum import StrEnum, auto


class Op(StrEnum):
    # Leaves that a caller fills. Their attribute is a name or a number.
    INPUT = auto()  # a value for each step
    FLAG = auto()  # the same, without a gradient
    STATIC = auto()  # a value for each sequence
    MASK = auto()  # the same, without a gradient
    STATE = auto()
    PARAMETER = auto()
    ARGUMENT = auto()  # of the body of a LOOP or a CUSTOM_GRADIENT

    # Leaves that hold their values.
    CONSTANT = auto()  # one number everywhere
    TABLE = auto()

    # Element-wise, on arguments of the node's own shape. Comparisons give 0 or 1.
    COPY = auto()
    DETACH = auto()
    NEG = auto()
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    TANH = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    ATAN = auto()
    ROUND = auto()  # a half goes to the even number
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MAXIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    WHERE = auto()

    VIEW = auto()  # other strides over its argument: reshape, permute, slice, expand, sliding window
    SUM = auto()
    MAX = auto()
    CUMSUM = auto()  # along the first axis
    CONTRACT = auto()  # an einsum of two arguments
    CONCAT = auto()
    GATHER = auto()  # (table, index): entries of the table's first axis; NaN for an index out of range
    LOOP = auto()  # a recurrence along the first axis of some arguments
    RESULT = auto()  # one of a LOOP's results
    CUSTOM_GRADIENT = auto()  # its first argument, with a backward function of its own

    # Only in lowered graphs and their gradients.
    PRODUCT = auto()  # (x, weight) or (x, weight, addend): a matrix multiplication by a parameter
    SCATTER = auto()  # the adjoint of views
    SCATTER_ROWS = auto()  # (values, index): the adjoint of GATHER

    # Leaves of a plan, which `planning/plan.py` describes.
    OUTPUT = auto()
    OUTPUT_GRADIENT = auto()
    INPUT_GRADIENT = auto()
    NEXT_STATE = auto()
    CARRY = auto()
    NEXT_CARRY = auto()
    SAVED = auto()
    RUNNING_SUM = auto()


# The element-wise operations, and how many arguments each takes.
ELEMENTWISE = {
    **dict.fromkeys((Op.COPY, Op.DETACH, Op.NEG, Op.EXP, Op.LOG, Op.SQRT, Op.TANH, Op.SIGMOID), 1),
    **dict.fromkeys((Op.SOFTPLUS, Op.ERF, Op.SIN, Op.COS, Op.ATAN, Op.ROUND), 1),
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAXIMUM, Op.LESS, Op.LESS_EQUAL, Op.EQUAL), 2),
    Op.WHERE: 3,
}
REDUCTIONS = frozenset({Op.SUM, Op.MAX})
PER_SEQUENCE = frozenset({Op.STATIC, Op.MASK})
DIFFERENTIABLE_INPUTS = frozenset({Op.INPUT, Op.STATIC})
