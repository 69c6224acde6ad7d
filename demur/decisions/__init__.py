"""The record of every decision: writing it, searching it, and the shift report."""
