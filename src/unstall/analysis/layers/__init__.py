"""The model's own time, module by module."""
