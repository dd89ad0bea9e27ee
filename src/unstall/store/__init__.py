"""The run format: record types, the writer and the reader."""
