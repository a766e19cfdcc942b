"""Reads a shard of an integer weight, in any tool's layout, into the one packed form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_worker.checkpoint.catalog import WORD_BYTES, Catalog, Packing, WrongTensorError
from disagg_worker.checkpoint.formats import PackedRow
from disagg_worker.checkpoint.reader import Reader, covering
from disagg_worker.checkpoint.tensor_index import damaged
from disagg_worker.ops.quantized import MIDDLE_CODES, QuantizedWeight

# Which four bits of an AWQ word each of its eight outputs has.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_ONE_IN_EACH_CODE = {"int4": 0x11111111, "int8": 0x01010101}
_SIGN_BIT = 0x80


@dataclass(frozen=True, slots=True)
class IntegerWeight:
    """Some rows of a weight that has `width` columns."""

    catalog: Catalog
    reader: Reader
    packing: Packing
    width: int
    rows: range

    def read(self, columns: range, row: PackedRow, dtype: torch.dtype) -> QuantizedWeight:
        found = self.packing.format
        codes, scales, zero_points = self._codes(columns), self._scales(), self._zero_points()
        groups = self._column_groups()[columns.start : columns.stop]
        order = None
        if found.reordered:
            order, is_padding = _gathered(groups, row)
            groups, codes = groups[order], self._unpacked(codes)[:, order]
            codes[:, is_padding] = zero_points[:, groups[is_padding]]
            codes = codes[:, 0::2] | codes[:, 1::2] << 4 if found.element == "int4" else codes
        if found.element == "int8":
            codes ^= _SIGN_BIT
        kept = groups[:: row.group or len(columns)]
        return QuantizedWeight(
            element=found.element,
            codes=codes,
            row_scales=torch.ones(len(codes)) if row.group else scales[:, 0].float().contiguous(),
            dtype=dtype,
            group_scales=scales[:, kept] if row.group else None,
            group=row.group,
            activations=found.activations,
            zero_points=zero_points[:, kept] if found.zero_points else None,
            column_order=None if order is None else order.int(),
            padding=row.columns - len(columns),
        )

    @property
    def _per_word(self) -> int:
        return self.packing.format.codes_per_byte * WORD_BYTES

    @property
    def _groups(self) -> range:
        return range(ceil_div(self.width, self.packing.format.group or self.width))

    def _codes(self, columns: range) -> Tensor:
        """Unsigned, in bytes that hold a row's neighbouring columns."""
        name, layout = self.packing.codes, self.packing.layout
        if layout == "bytes":
            return self.reader.rectangle(name, self.rows, columns).bitwise_xor_(_SIGN_BIT)
        words = covering(columns, self._per_word)
        if layout == "awq":
            codes = self._awq_codes(range(words.start * 8, min(words.stop * 8, self.width)))
        elif layout == "gptq":
            codes = _as_bytes(self.reader.rectangle(name, words, self.rows).T)
        else:
            codes = _as_bytes(self.reader.rectangle(name, self.rows, words))
        per_byte, first = self.packing.format.codes_per_byte, columns.start % self._per_word
        return codes[:, first // per_byte : (first + len(columns)) // per_byte]

    def _awq_codes(self, columns: range) -> Tensor:
        words = self.reader.rectangle(self.packing.codes, columns, covering(self.rows, 8))
        even, odd = _as_bytes(words)[0::2], _as_bytes(words)[1::2]
        # A byte has two outputs of one input, and is to have two inputs of one output.
        turned = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], dim=-1).flatten(1)
        return turned.T.contiguous()[self._places_in_words()]

    def _places_in_words(self) -> Tensor:
        """Where each row is among the codes of the words that cover the rows."""
        places = torch.arange(len(self.rows)) + self.rows.start % self._per_word
        if self.packing.layout == "awq":
            return places - places % 8 + torch.tensor(_AWQ_PLACES)[places % 8]
        return places

    def _unpacked(self, codes: Tensor) -> Tensor:
        if self.packing.format.element == "int8":
            return codes
        return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)

    def _by_row_and_group(self, name: str) -> Tensor:
        if self.packing.groups_first:
            return self.reader.rectangle(name, self._groups, self.rows).T
        if self.catalog.index[name].shape in ((), (1,)):
            return self.reader.rows(name).expand(len(self.rows), 1)
        return self.reader.rows(name, self.rows).view(len(self.rows), len(self._groups))

    def _scales(self) -> Tensor:
        scales = self._by_row_and_group(self.packing.scales)
        if not scales.isfinite().all():
            raise self._damaged(self.packing.scales, "cannot be scales")
        return scales

    def _zero_points(self) -> Tensor:
        """Unsigned, by row and group."""
        name, found = self.packing.zero_points, self.packing.format
        middle = MIDDLE_CODES[found.element]
        if name is None:
            return torch.tensor(middle, dtype=torch.uint8).expand(len(self.rows), len(self._groups))
        if self.catalog.index[name].dtype == "I8":
            zero_points = self._by_row_and_group(name) + middle
        else:
            outputs = covering(self.rows, self._per_word)
            if self.packing.groups_first:
                words = self.reader.rectangle(name, self._groups, outputs)
            else:
                words = self.reader.rectangle(name, outputs, self._groups).T
            if found.zeros_less_one:
                # GPTQModel subtracts from whole words, so a zero borrows from its neighbour.
                words += _ONE_IN_EACH_CODE[found.element]
            zero_points = self._unpacked(_as_bytes(words))[:, self._places_in_words()].T
        if not found.zero_points and (zero_points != middle).any():
            fields = "sym and checkpoint_format" if self.packing.groups_first else "symmetric"
            raise WrongTensorError(
                self.catalog.folder,
                f"tensor {name!r} has zero points other than {middle}, yet by {fields} it has none",
            )
        return zero_points

    def _column_groups(self) -> Tensor:
        name, found = self.packing.column_groups, self.packing.format
        neighbours = torch.arange(self.width) // (found.group or self.width)
        if name is None:
            return neighbours
        stored = self.reader.rows(name).long()
        # compressed-tensors leaves -1 in a module that was never sorted.
        if torch.equal(stored, neighbours) or (stored == -1).all():
            return neighbours
        if not torch.equal(stored.sort().values, neighbours):
            raise self._damaged(name, f"are not groups of {found.group or self.width} columns")
        if not found.reordered:
            fields = "desc_act and static_groups" if self.packing.groups_first else "actorder"
            raise WrongTensorError(
                self.catalog.folder,
                f"tensor {name!r} reorders the columns, yet by {fields} they keep their order",
            )
        return stored

    def _damaged(self, name: str, how: str) -> ConfigError:
        return damaged(self.catalog.index[name].path, f"tensor {name!r} has values that {how}")


def _gathered(groups: Tensor, row: PackedRow) -> tuple[Tensor, Tensor]:
    """Orders columns by their `groups`, so that each group starts at a multiple of `row.group`.
    Returns the order, and which of its places are padding. Those repeat the column before."""
    by_group, columns = groups.sort(stable=True)
    counts = torch.bincount(by_group)
    gaps = -counts % row.group
    places = torch.arange(len(groups)) + (gaps.cumsum(0) - gaps)[by_group]
    is_padding = torch.ones(row.columns, dtype=torch.bool).index_fill_(0, places, False)
    return columns[(~is_padding).cumsum(0) - 1], is_padding


def _as_bytes(words: Tensor) -> Tensor:
    # Flat, since a dimension of one may have any stride, which a view cannot change.
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
