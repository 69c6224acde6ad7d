"""Grafana's configuration, and the code that writes its JSON files."""
