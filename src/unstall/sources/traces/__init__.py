"""Reads the Chrome traces that torch.profiler writes. docs/traces.md describes what is taken from them."""
