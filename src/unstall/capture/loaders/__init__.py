"""What is recorded of a loader of any kind: which one it is, each call into it, and each batch."""
