"""The usual hand-written launcher: its rank has a session of its own, and it passes nothing on."""

import subprocess
import sys

sys.exit(subprocess.Popen([sys.executable, "loader.py", *sys.argv[1:]], start_new_session=True).wait())
