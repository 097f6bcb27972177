"""Answering with a saved model: the ONNX engine, and resuming, sharding and sorting large jobs."""
