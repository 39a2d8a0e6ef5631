from quickstudy.cli.main import main

main()
