"""Hides the optional packages that Ray imports at the start of each process, if it finds them.

Python runs this file when its folder is on `PYTHONPATH`. `plain_installation` in `tests/sessions.py` says why.
"""

import sys

sys.modules.update(dict.fromkeys(["pyarrow", "pydantic", "starlette", "wcwidth"]))  # Importing one now raises.
