"""The charts of a page. Those of a run give None, or no chart, where it has no data for them."""
