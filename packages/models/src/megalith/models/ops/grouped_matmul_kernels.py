# mypy: allow-untyped-defs
"""A Triton kernel that adds the experts' weight gradients to an fp32 sum, which torch's grouped product cannot do.

Importing this module imports Triton.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILES = {"TILE": 128, "DEPTH": 64}
OPTIONS = {"num_warps": 8, "num_stages": 3}


def add_weight_gradients(total: Tensor, grad_output: Tensor, rows: Tensor, ends: Tensor) -> None:
    """Takes contiguous [experts, out, in], [rows, out] and [rows, in], and where each expert's rows end."""
    experts, outputs, inputs = total.shape
    grid = triton.cdiv(inputs, TILES["TILE"]), triton.cdiv(outputs, TILES["TILE"]), experts
    with torch.cuda.device(total.get_device()):
        add_products[grid](total, grad_output, rows, ends, OUTPUTS=outputs, INPUTS=inputs, **TILES, **OPTIONS)


@triton.jit
def add_products(
    Total, GradOutput, Rows, Ends,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Adds to one tile of one expert's matrix. No other program writes there, so the sum has a fixed order."""
    expert = tl.program_id(2)
    start, end = tl.load(Ends + expert - 1, mask=expert > 0, other=0), tl.load(Ends + expert)
    inputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)
    product = tl.zeros([TILE, TILE], tl.float32)
    for first in range(start, end, DEPTH):
        rows = (first + tl.arange(0, DEPTH)).to(tl.int64)[:, None]
        left = tl.load(
            GradOutput + rows * OUTPUTS + outputs[None, :], (rows < end) & (outputs[None, :] < OUTPUTS), 0.0
        )
        right = tl.load(
            Rows + rows * INPUTS + inputs[None, :], (rows < end) & (inputs[None, :] < INPUTS), 0.0
        )
        product = tl.dot(tl.trans(left), right, product)
    Tile = Total + (expert.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs[None, :]
    inside = (outputs[:, None] < OUTPUTS) & (inputs[None, :] < INPUTS)
    tl.store(Tile, tl.load(Tile, inside) + product, inside)
