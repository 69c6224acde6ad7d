"""`python -m training.fit`. With no `__init__.py`, this hides nobody's own `training`."""

import sys

from demur.cli import main

if __name__ == "__main__":
    main(["fit", *sys.argv[1:]])
