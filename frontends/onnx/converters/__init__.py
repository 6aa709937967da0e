"""A converter for each of ONNX's operators."""
