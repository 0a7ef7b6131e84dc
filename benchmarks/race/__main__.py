from benchmarks.race.command import main

main()
