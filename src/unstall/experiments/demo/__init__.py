"""The built-in workload of `unstall demo`."""
