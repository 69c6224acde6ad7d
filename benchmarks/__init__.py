"""Measurements for the docs. Run them from the repository's root, on an otherwise idle machine."""
