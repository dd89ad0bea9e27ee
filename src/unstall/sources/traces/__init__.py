"""Reads the Chrome traces that torch.profiler writes. docs/gpus.md describes what is taken from them."""
