"""A layer in a `torch.fx` graph."""

from typing import Any

import torch
from torch.fx import Proxy


def as_one_node(module: torch.nn.Module, input: Proxy, *args: Any, **keywords: Any) -> Any:
    """A call of `module` for `torch.fx`, which by itself keeps only torch's own modules whole."""
    tracer: Any = input.tracer
    # The hooks have been traced on the way here, and the node would run them again.
    if module._forward_hooks or module._forward_pre_hooks or module is tracer.root:
        raise RuntimeError(
            "torch.fx takes this layer inside a model and without hooks; "
            "use torch.export, or gatewise.to_torch first"
        )
    given = {name: value for name, value in keywords.items() if value is not None}
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input, *args), given)
