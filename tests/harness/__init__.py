"""Controls the sandbox cluster for the end-to-end tests, the demo and the benchmarks.

All of them run in the cluster's network namespace.
"""
