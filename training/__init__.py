"""Fits a bundle. Private to Demur, apart from the `python -m` commands."""
