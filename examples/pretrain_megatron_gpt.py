"""Stands in for Megatron's pretrain_gpt.py, so that a launch script needs no other change."""

import sys

from megalith.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]], prog_name="megalith")
