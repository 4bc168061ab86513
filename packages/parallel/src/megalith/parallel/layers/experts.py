"""Expert parallelism: rows travel to the rank that holds their expert, and back."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from megalith.parallel.communication.collectives import all_to_all
from megalith.parallel.communication.world import Axis


def dispatch_rows(experts: nn.Module, axis: Axis) -> None:
    """Makes `experts(rows, owners)` send each row to the rank that holds its expert, and fetch the result.

    The rows must be sorted by expert, and each parameter must be stacked by expert along dimension 0.
    """
    total = len(next(experts.parameters()))
    if total % axis.size:
        raise ValueError(f"{total} experts do not divide among {axis.size} ranks")
    # The sizes of the exchange are only known once the device has counted. A decorator would import the compiler.
    experts.forward = partial(torch.compiler.disable(_dispatch), experts.forward, total, axis)


def _dispatch(forward: Callable[..., Tensor], total: int, axis: Axis, rows: Tensor, owners: Tensor) -> Tensor:
    """Exchanges the counts and then the rows, runs this rank's experts, and sends the results back."""
    local = total // axis.size
    # Not bincount, which waits for the device to find the largest value.
    outgoing = torch.searchsorted(owners, torch.arange(total + 1, device=owners.device)).diff()
    incoming = all_to_all(outgoing, [local] * axis.size, [local] * axis.size, axis)
    sent, received = torch.stack([outgoing, incoming]).view(2, axis.size, local).tolist()
    send, receive = [*map(sum, sent)], [*map(sum, received)]
    arrivals = (
        torch.arange(total, device=rows.device)
        .remainder(local)
        .repeat_interleave(incoming, output_size=sum(receive))
    )
    local_owners, order = arrivals.sort(stable=True)
    results = forward(all_to_all(rows, receive, send, axis).index_select(0, order), local_owners)
    return all_to_all(results.index_select(0, order.argsort()), send, receive, axis)
