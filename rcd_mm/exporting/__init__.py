"""From a classifier to ONNX graphs: those of a model folder, and an export with its resize, int8 and bundle."""
