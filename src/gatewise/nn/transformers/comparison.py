"""The check that the installed library's function computes what ours does."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gatewise.compat import pytree
from gatewise.nn.scan import scan

Draw = Callable[..., Tensor]
# The arguments that a function needs, and values other than the defaults for the rest.
Example = tuple[list[Any], dict[str, Any]]

_B, _T, _D, _H, _G, _N, _P = 2, 5, 3, 4, 2, 6, 3


def _convolution(draw: Draw) -> Example:
    return [draw(_B, _D, _T), draw(_D, 3)], {"bias": draw(_D), "activation": "silu", "dilation": 2}


def _mamba(draw: Draw) -> Example:
    needed = [
        draw(_B, _D, _T),
        draw(_B, _D, _T).abs(),
        -draw(_D, _N).abs(),
        draw(_B, _N, _T),
        draw(_B, _N, _T),
    ]
    rest = {"D": draw(_D), "z": draw(_B, _D, _T), "delta_bias": draw(_D)}
    return needed, rest | {"delta_softplus": True, "return_last_state": True}


def _mamba_layer(draw: Draw) -> Example:
    module = SimpleNamespace(A_log=draw(_D, _N), D=draw(_D), dt_proj=SimpleNamespace(bias=draw(_D)))
    module.use_mambapy = module.use_associative_scan = False
    return [module, *draw(2, _B, _D, _T), *draw(2, _B, _T, _N), draw(_B, _D, _T), None], {}


def _mamba2(draw: Draw) -> Example:
    needed = [draw(_B, _T, _H, _P), draw(_B, _T, _H), -draw(_H).abs(), *draw(2, _B, _T, _G, _N), 2]
    rest = {"D": draw(_H), "dt_bias": draw(_H), "initial_states": draw(_B, _H, _P, _N)}
    return needed, rest | {"dt_softplus": True, "dt_limit": (0.3, 1.5), "return_final_states": True}


def _delta_rule(draw: Draw) -> Example:
    vectors = [*draw(2, _B, _T, _G, _N) / 2, draw(_B, _T, _H, _P)]
    rest = {
        "initial_state": draw(_B, _H, _N, _P),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }
    return [*vectors, -draw(_B, _T, _H).abs(), draw(_B, _T, _H).sigmoid()], rest


def _rwkv(draw: Draw) -> Example:
    return [*draw(2, _D), *draw(2, _B, _T, _D)], {"state": list(draw(3, _B, _D).abs()), "return_state": True}


_EXAMPLES = {
    "causal_convolution": _convolution,
    "mamba_scan": _mamba,
    "mamba_layer_scan": _mamba_layer,
    "mamba2_scan": _mamba2,
    "gated_delta_rule": _delta_rule,
    "weighted_key_value": _rwkv,
}


@contextmanager
def _plain_settings() -> Iterator[None]:
    """Whatever modes the caller is in. The library's warning about its slow path would mislead here."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    before, logger.disabled = logger.disabled, True
    try:
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        logger.disabled = before


def _outcomes(function: Callable[..., Any], example: Callable[[Draw], Example]) -> Iterator[Any]:
    """The results and gradients without the optional arguments, and then with them."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    needed, rest = pytree.tree_map_only(Tensor, lambda own: own.clone().requires_grad_(), example(draw))
    leaves = [own for own in pytree.tree_leaves((needed, rest)) if isinstance(own, Tensor)]
    for keywords in (dict[str, Any](), rest):
        results = function(*needed, **keywords)
        tensors = [own for own in pytree.tree_leaves(results) if own is not None]
        gradients = [draw(own.shape) for own in tensors]
        yield results, torch.autograd.grad(tensors, leaves, gradients, materialize_grads=True)


def _arguments(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    return [(own.name, own.default) for own in inspect.signature(function).parameters.values()]


def difference(
    theirs: Callable[..., Any], signature: Callable[..., Any], ours: Callable[..., Any]
) -> str | None:
    """How `theirs`, which takes the arguments of `signature`, differs from `ours`, if it does."""
    # The reference compiles nothing, and it is the equations that are in question.
    fused = partial(ours, partial(scan, backend="reference"))
    if _arguments(signature) != _arguments(fused):
        return "takes other arguments"
    example = _EXAMPLES[ours.__name__]
    with _plain_settings():
        found = list(_outcomes(fused, example))
        try:
            torch.testing.assert_close(found, list(_outcomes(theirs, example)), rtol=1e-4, atol=1e-4)
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError, IndexError):
            return "gives other results"
    return None
