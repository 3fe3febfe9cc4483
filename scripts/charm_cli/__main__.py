from charm_cli.main import main

main()
