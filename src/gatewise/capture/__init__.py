"""Turn a torch module or an ONNX file into a `Model`."""
