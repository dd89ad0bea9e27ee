"""Tells you why PyTorch training is waiting."""
