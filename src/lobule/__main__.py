import sys

from lobule.cli.main import main

sys.exit(main())
