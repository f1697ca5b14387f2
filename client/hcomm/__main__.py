"""`python -m hcomm` is the `hcomm` command."""

from hcomm.cli import main

if __name__ == "__main__":
    main(prog_name="hcomm")
