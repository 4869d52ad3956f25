from vlplat.cli.app import main

main()
