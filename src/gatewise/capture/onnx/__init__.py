"""The front end for ONNX."""

import os

from gatewise.extras import naming_extras

# ONNX Runtime sends usage reports unless it finds this when it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

with naming_extras():
    import onnx  # noqa: F401
    import onnxruntime  # noqa: F401
