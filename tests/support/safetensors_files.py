"""Reads and writes safetensors files with numpy alone, in the types that numpy lacks too."""

import json
from typing import NamedTuple

import numpy as np

_RAW = {
    **dict.fromkeys(("U8", "I8", "F8_E4M3", "F8_E8M0"), np.uint8),
    "BOOL": np.bool_,
    "BF16": np.uint16,
    "F16": np.float16,
    "F32": np.float32,
    "I32": np.int32,
    "I64": np.int64,
}


class Stored(NamedTuple):
    """For a type that numpy lacks, `data` has the bits."""

    dtype: str
    data: np.ndarray


def read_tensors(folder):
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                flat = np.frombuffer(data[start + begin : start + end], _RAW[entry["dtype"]])
                tensors[name] = Stored(entry["dtype"], flat.reshape(entry["shape"]).copy())
    return tensors


def write_tensors(folder, tensors):
    # The widest types come first, which keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].data.itemsize)
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name in names:
        dtype, data = tensors[name]
        assert data.dtype == _RAW[dtype], name
        offsets = [end, end := end + data.nbytes]
        header[name] = {"dtype": dtype, "shape": data.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].data.tobytes())
