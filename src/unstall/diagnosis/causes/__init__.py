"""One family of causes a file. A cause takes a context and yields attributions; `registry.py` lists them."""
