"""The `cpu` back end: each operation checks its shapes and records itself for the library in src/.

Within one instruction set, every logit has the same bits whatever the batch, the chunks, the
blocks or the number of threads.
"""

from pathlib import Path

import torch

from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.attention import AttentionOperations
from disagg_worker.ops.cpu.compressed import CpuCompressed
from disagg_worker.ops.cpu.products import ProductOperations
from disagg_worker.ops.cpu.recorder import Recording
from disagg_worker.ops.cpu.rows import RowOperations
from disagg_worker.ops.cpu.weights import Packer


class CpuKernels(Packer, RowOperations, ProductOperations, AttentionOperations):
    device = torch.device("cpu")

    def __init__(self, name: str, library_file: Path, threads: int) -> None:
        self.name = name
        library = native.load_library(library_file)
        Packer.__init__(self, library)
        Recording.__init__(self, library, threads)

    @property
    def compressed(self) -> CpuCompressed:
        return CpuCompressed(self)
