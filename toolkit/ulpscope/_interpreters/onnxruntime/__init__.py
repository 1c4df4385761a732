"""Runs an ONNX graph one node at a time, on ONNX Runtime's own kernels."""
