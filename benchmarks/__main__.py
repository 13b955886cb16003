from benchmarks.steps import main

main()
