"""Puts a real server under bad traffic and too much traffic, and reports how it held."""
