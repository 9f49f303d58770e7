"""Makes `python -m counterpoint` run the command."""

from counterpoint.cli.app import main

main()
