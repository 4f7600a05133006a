from tutelage.cli.main import main

main()
