"""The floating-point type in which a device runs networks. Training and prediction use the same one."""

import torch


def precision_of(device: str) -> torch.dtype:
    """float32 on a CPU. On a GPU, bfloat16 if the card has it, and float16 on older ones such as the T4 and V100."""
    if device != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(device: str) -> torch.autocast:
    """A context in which a network computes in the device's precision."""
    dtype = precision_of(device)
    if dtype == torch.float32:
        return torch.autocast(device, enabled=False)
    # Autocast's cache of cast weights would go stale inside a CUDA graph.
    return torch.autocast(device, dtype, cache_enabled=False)


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's allocators, cuDNN and cuBLAS each report it in their own words."""
    signs = "out of memory", "can't allocate memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED"
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
