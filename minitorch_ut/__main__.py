import sys

from minitorch_ut.cli.main import main

sys.exit(main())
