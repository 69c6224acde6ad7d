"""Serves a bundle. Private to Demur, and free of torch."""
