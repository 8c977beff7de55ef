"""`python -m fedevent`."""

import sys
from pathlib import Path

# `python -m` puts the working directory first in sys.path, where a user's `strategies.py` would
# shadow the package of that name. Spawned workers inherit the corrected sys.path.
if not sys.flags.safe_path and Path(sys.path[0]) == Path.cwd():
    del sys.path[0]

from fedevent.cli.main import main

main()
