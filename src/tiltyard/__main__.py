"""`python -m tiltyard`, for when the scripts folder is not on the PATH."""

import sys

from tiltyard.cli.main import main

if __name__ == "__main__":  # a spawned process may import this module again
    sys.exit(main())
