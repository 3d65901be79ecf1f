"""`python -m fulmen`: the same as the `fulmen` command."""

import sys

from fulmen.cli import main

sys.exit(main())
