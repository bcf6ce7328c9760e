"""Write a `Model` as ONNX."""
