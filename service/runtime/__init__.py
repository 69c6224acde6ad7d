"""Moves images through threads and batches without blocking the event loop."""
