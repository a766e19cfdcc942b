"""What all the back end's operations share: the device, and the model's constants on it."""

from collections.abc import MutableMapping

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from disagg_api.errors import ConfigError
from disagg_worker.ops.interface import Norm, RopeTables, require
from disagg_worker.ops.triton.card import default_device, describe
from disagg_worker.ops.triton.variants import Variants


class Operations:
    def __init__(
        self, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is that of the activations that no weight or input decides."""
        self.device = device or default_device()
        self.dtype = dtype or (torch.float32 if self.device.type == "cpu" else torch.bfloat16)
        self.card = describe(self.device)
        self.used = Variants()
        self._uploaded: MutableMapping[Tensor, dict[torch.dtype, Tensor]] = WeakIdKeyDictionary()

    def resident(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A model's small constant, on the device. The copy lives as long as the original."""
        if tensor.device == self.device and tensor.dtype == dtype and tensor.is_contiguous():
            return tensor
        by_dtype = self._uploaded.setdefault(tensor, {})
        if dtype not in by_dtype:
            by_dtype[dtype] = tensor.to(self.device, dtype).contiguous()
        return by_dtype[dtype]

    def resident_norm(self, norm: Norm, width: int) -> Norm:
        require(norm.weight.shape == (width,), f"the norm must have {width} weights")
        return Norm(self.resident(norm.weight), norm.epsilon)

    def resident_rope(self, rope: RopeTables) -> RopeTables:
        return RopeTables(self.resident(rope.cos), self.resident(rope.sin))

    def check_dtype(self, field: str, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and self.device.type == "cpu":
            raise ConfigError(
                f"{field}: Triton's interpreter gives wrong results in bfloat16; set it to float32"
            )
        if dtype == torch.float8_e4m3fn and not self.card.has_fp8:
            raise ConfigError(f"{field}: this GPU is older than FP8; set it to bfloat16")
