import sys

from warpgather._cli import main

sys.exit(main())
