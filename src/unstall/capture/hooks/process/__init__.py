"""Hooks on the process itself: its children, its collector and its end."""
