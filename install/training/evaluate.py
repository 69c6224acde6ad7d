"""`python -m training.evaluate`. With no `__init__.py`, this hides nobody's own `training`."""

import sys

from demur.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
