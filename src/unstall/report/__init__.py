"""Turns results into what people and programs read.

`documents` builds one `Document` for each kind of result, out of `sections` and `charts`. Each of the `renderers`
draws any document. JSON, the metrics and the `exports` are made from the results themselves.
"""
