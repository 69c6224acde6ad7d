"""What is promised, on which evidence, and whether it holds. It does no input or output."""
