import sys

from gpuleash.cli import main

sys.exit(main())
