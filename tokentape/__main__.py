from tokentape.cli.main import main

main()
