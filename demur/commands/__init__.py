"""The commands that need neither torch nor a server."""
