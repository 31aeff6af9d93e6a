# This file makes Cython compile `templates.py`, because `fill` runs for each result that has several parts.
