"""ONNX graphs: made, opened up, fused, checked, and written into a bundle."""
