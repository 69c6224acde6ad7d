"""Inspection: patch features of whole frames, scored against the good parts."""
