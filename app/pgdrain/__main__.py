"""`python -m pgdrain` is the `pgdrain` command."""

from pgdrain.cli import main

main()
