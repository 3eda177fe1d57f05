"""`python -m pyig`, which is also how `torchrun` starts the command line."""

import sys

from pyig.cli import main

sys.exit(main())
