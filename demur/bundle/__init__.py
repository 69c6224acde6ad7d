"""The folder that a fit writes and the service reads."""
