"""What the Triton kernels share: the card, and the model's small constants on it."""

from collections.abc import MutableMapping

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from disagg_api.errors import ConfigError
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.triton.card import default_device, describe


class TritonBackend(Backend):
    name = "triton"

    def __init__(
        self, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        device = device or default_device()
        super().__init__(
            device, dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
        )
        self.card = describe(device)
        self._uploaded: MutableMapping[Tensor, dict[torch.dtype, Tensor]] = WeakIdKeyDictionary()

    def resident(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A model's small constant, on the device. The copy lives as long as the original."""
        if tensor.device == self.device and tensor.dtype == dtype and tensor.is_contiguous():
            return tensor
        by_dtype = self._uploaded.setdefault(tensor, {})
        if dtype not in by_dtype:
            by_dtype[dtype] = tensor.to(self.device, dtype).contiguous()
        return by_dtype[dtype]

    def check_dtype(self, field: str, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and self.device.type == "cpu":
            raise ConfigError(
                f"{field}: Triton's interpreter gives wrong results in bfloat16; set it to float32"
            )
        if dtype == torch.float8_e4m3fn and not self.card.has_fp8:
            raise ConfigError(f"{field}: this GPU is older than FP8; set it to bfloat16")
