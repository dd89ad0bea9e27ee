"""The parts that documents are put together from, by subject."""
