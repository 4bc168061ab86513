import os

import pytest

from megalith.parallel import Node, launcher_ranks, this_node

SRUN = "SLURM_JOB_ID=7 SLURM_STEP_NUM_NODES=2 SLURM_NODEID=1 SLURM_STEP_NODELIST=gpu[03-06,09],cpu1"


@pytest.mark.parametrize(
    ("variables", "ranks", "node"),
    [
        ("", None, None),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=16 SLURM_PROCID=0 SLURM_NNODES=2", None, None),  # A batch script.
        (f"{SRUN} SLURM_STEP_NUM_TASKS=2", None, Node(1, 2, "gpu03:29507")),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=2 MASTER_ADDR=::1 MASTER_PORT=5", None, Node(1, 2, "[::1]:5")),
        ("NODE_RANK=1 MASTER_ADDR=head MASTER_PORT=5", None, Node(1, 2, "head:5")),
        (
            f"{SRUN} SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=11 SLURM_LOCALID=3",
            (11, 3, 16, 8, "gpu03:29507"),
            None,
        ),
        (
            f"{SRUN} RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=5",
            (5, 1, 8, 4, "head:5"),
            None,
        ),
    ],
)
def test_a_process_is_a_rank_or_a_nodes_launcher(monkeypatch, variables, ranks, node):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
        assert (launcher_ranks() or this_node(2)) == (ranks or node)
