"""What `accelerate` puts into models of the transformers library, which is never imported here."""

from gatewise.nn.transformers.recurrences import (
    causal_convolution,
    gated_delta_rule,
    mamba2_scan,
    mamba_scan,
)
from gatewise.nn.transformers.swap import accelerated_rwkv_instance

# Pickles name this path, so that files can move.
for _function in (causal_convolution, gated_delta_rule, mamba2_scan, mamba_scan, accelerated_rwkv_instance):
    _function.__module__ = __name__
