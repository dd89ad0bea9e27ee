"""Hooks on the phases of a step."""
