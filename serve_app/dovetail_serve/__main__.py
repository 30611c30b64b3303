from dovetail_serve.cli import main

main()
