"""`python -m sglscope`."""

from sglscope.cli import main

main()
