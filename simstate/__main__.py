"""`python -m simstate` is the `simstate` command."""

import sys

from simstate.cli.main import main

sys.exit(main())
