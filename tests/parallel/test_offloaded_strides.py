"""A compiled backward pass asserts the strides of what was saved, so offloading must keep them."""

import pytest
import torch

from megalith.parallel import offload_saved_tensors

VIEWS = {
    "transposed": lambda x: x.T,
    "with gaps": lambda x: x[:, 1:4],
    "expanded": lambda x: x[:, None, :5].expand(-1, 3, -1),
    "scalar": lambda x: x[1, 1],
}


@pytest.mark.parametrize("view", VIEWS)
def test_an_offloaded_tensor_comes_back_with_its_strides(view):
    saved = VIEWS[view](torch.arange(32.0).view(4, 8).requires_grad_())
    with offload_saved_tensors():
        result = saved.sin()
    restored = result.grad_fn._saved_self
    assert restored.data_ptr() != saved.data_ptr()
    assert restored.equal(saved) and restored.stride() == saved.stride()
