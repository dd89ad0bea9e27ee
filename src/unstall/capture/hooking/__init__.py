"""The means by which a hook does no harm: its guard, its patching, and reading objects without running them."""
