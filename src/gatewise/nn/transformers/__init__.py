"""What `accelerate` puts into models of the transformers library, which is never imported here."""

from gatewise.nn.transformers.recurrences import (
    causal_convolution,
    gated_delta_rule,
    mamba2_scan,
    mamba_layer_scan,
    mamba_scan,
)
from gatewise.nn.transformers.swap import accelerated_rwkv_instance

__all__ = [
    "accelerated_rwkv_instance",
    "causal_convolution",
    "gated_delta_rule",
    "mamba2_scan",
    "mamba_layer_scan",
    "mamba_scan",
]

# Pickles name this path, so that files can move.
for _name in __all__:
    globals()[_name].__module__ = __name__
