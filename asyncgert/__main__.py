from asyncgert.cli import main

main()
