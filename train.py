"""`python train.py model=imnet` is `lobule train model=imnet`."""

import sys

from lobule.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
