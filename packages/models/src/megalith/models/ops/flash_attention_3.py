"""Swaps FlashAttention 3 in for torch's own flash kernel, which is FlashAttention 2."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import attention

logger = logging.getLogger("megalith.models")


def has_flash_attention_3(device: torch.device) -> bool:
    """Returns whether FlashAttention 3 is installed, and the device is a Hopper card, which it is written for."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    if not is_hopper or importlib.util.find_spec("flash_attn_interface") is None:
        return False
    try:
        with flash_attention_3():
            return True
    except (ImportError, OSError, RuntimeError) as error:  # Such as a build for another version of torch.
        logger.warning(f"FlashAttention 3 is installed but does not load, so it is not used: {error}")
        return False


@contextmanager
def flash_attention_3() -> Iterator[None]:
    """Makes all flash attention in this process use FlashAttention 3 until the block ends. It refuses dropout.

    Torch has only this process-wide switch. A kernel that the user has activated stays.
    """
    if attention.current_flash_attention_impl() is not None:
        yield
        return
    attention.activate_flash_attention_impl("FA3")
    try:
        yield
    finally:
        attention.restore_flash_attention_impl()
