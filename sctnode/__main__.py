from sctnode.cli.main import main

main()
