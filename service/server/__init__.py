"""The processes that run the app: our supervisor and its workers, or Ray Serve."""
