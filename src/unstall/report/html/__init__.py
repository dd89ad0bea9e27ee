"""Self-contained HTML pages. Python decides all that is shown; the script only draws it."""
