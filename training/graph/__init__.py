"""ONNX graphs: exported, opened up, lowered and fused. It knows nothing else of a fit."""
