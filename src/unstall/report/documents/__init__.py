"""One document for each kind of result. They decide what is said, and know nothing of how it is drawn."""
