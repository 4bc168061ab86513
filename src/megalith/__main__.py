"""`python -m megalith`, which is also what `torchrun -m megalith` starts."""

from megalith.cli import main

if __name__ == "__main__":
    main(prog_name="megalith")
