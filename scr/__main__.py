from scr.cli import main

main()
