"""Benchmarks. docs/performance.md describes their methods and current results."""
