"""`python -m ppl_cf`, the same as `ppl-cf`."""

import sys

from ppl_cf.cli import main

if __name__ == "__main__":
    sys.exit(main())
