"""Demur beside other Python servers, and beside no server at all."""
