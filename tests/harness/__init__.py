"""Servers, clients, files and simulations that the tests use, and lend to the benchmarks."""
