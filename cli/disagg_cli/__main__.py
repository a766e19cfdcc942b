"""`python -m disagg_cli`, which is how `disagg serve` starts its children."""

from disagg_cli.main import main

main(prog_name="disagg")
