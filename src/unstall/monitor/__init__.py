"""Samples the host and the job's processes from outside them."""
