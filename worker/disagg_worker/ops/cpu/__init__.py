"""The CPU back end. Each kernel checks its shapes and records itself, for the C++ library in src/.

Within one instruction set, every logit has the same bits whatever the batch, the chunks, the
blocks or the number of threads.
"""

from disagg_worker.ops.cpu.attention import AttentionKernels
from disagg_worker.ops.cpu.elementwise import ElementwiseKernels
from disagg_worker.ops.cpu.linear import LinearKernels
from disagg_worker.ops.cpu.lora import LoraKernels
from disagg_worker.ops.cpu.recurrent import RecurrentKernels
from disagg_worker.ops.cpu.sparse_mla import SparseMlaKernels
from disagg_worker.ops.cpu.weights import Packer


class CpuKernels(
    Packer,
    ElementwiseKernels,
    LinearKernels,
    LoraKernels,
    AttentionKernels,
    SparseMlaKernels,
    RecurrentKernels,
):
    pass
