import sys

from overlap.cli.main import main

sys.exit(main())
