"""Fits, evaluates and calibrates a bundle. Private to Demur."""
