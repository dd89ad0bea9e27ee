"""Hooks on loaders: torch's DataLoader, and those of other libraries."""
