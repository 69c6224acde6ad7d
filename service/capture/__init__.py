"""Keeps deferred images, and a random sample of all, for people to look at."""
