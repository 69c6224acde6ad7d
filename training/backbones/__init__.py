"""The classifiers that a fit builds on. Each becomes ONNX before anything else."""
