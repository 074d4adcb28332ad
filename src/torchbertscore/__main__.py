"""`python -m torchbertscore`."""

import sys

from torchbertscore.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
