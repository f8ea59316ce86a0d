from leafgrid.launch.cli import main

main()
