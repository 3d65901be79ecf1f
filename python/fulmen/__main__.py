"""`python -m fulmen`: the same as the `fulmen` command."""

import sys

from fulmen._cli import main

sys.exit(main())
