"""Uncertainty for a trained image classifier, without retraining it."""

from importlib.metadata import version

__version__ = version("demur")
