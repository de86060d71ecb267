import sys

from bndsl.cli.main import main

sys.exit(main())
