"""Workers cannot import what a package's `__main__` defines, so the work is in `command`."""

from benchmarks.race.command import main

main()
