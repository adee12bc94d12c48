"""Prediction, evaluation, ONNX export and the Python API."""
