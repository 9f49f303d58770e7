from counterpoint.cli.app import main

main()
