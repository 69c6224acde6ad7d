"""Keeps images for people to look at."""
