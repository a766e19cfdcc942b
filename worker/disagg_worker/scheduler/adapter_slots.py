"""Which LoRA adapter is in each of a worker's slots, and which makes room for the next.

Only the requests in the batch hold a slot. They end without waiting for any other worker's pool,
so no wait for a slot is part of a cycle. A step pins its requests, so a slot that nobody holds is
one that no step reads, and it can be filled while others run.
"""

from dataclasses import dataclass

from disagg_worker.core.adapters import Adapter
from disagg_worker.core.request import Request
from disagg_worker.core.sequence import NONE


@dataclass(eq=False, slots=True)
class _Slot:
    number: int
    adapter: Adapter | None = None
    is_loading: bool = False
    holders: int = 0
    last_used: int = 0


class AdapterSlots:
    """Each admission round asks about its requests in their fair order."""

    def __init__(self, count: int) -> None:
        self._slots = [_Slot(number) for number in range(count)]
        self._by_adapter: dict[Adapter, _Slot] = {}
        self._loads: list[tuple[int, Adapter]] = []
        self._uses = 0
        # In this round: the slots that earlier requests are about to use, and those that they wait
        # to see empty. Without the second, a busy adapter's later requests would starve them.
        self._claimed: set[_Slot] = set()
        self._draining: dict[Adapter, _Slot] = {}

    @property
    def is_loading(self) -> bool:
        return any(slot.is_loading for slot in self._slots)

    def has(self, adapter: Adapter) -> bool:
        return adapter in self._by_adapter

    def begin_round(self) -> None:
        self._claimed.clear()
        self._draining.clear()

    def may_have(self, adapter: Adapter) -> bool:
        """Whether there is a slot for it. If not, one is set to drain."""
        if slot := self._by_adapter.get(adapter):
            return slot not in self._draining.values()
        if self._spare():
            return True
        taken = {*self._claimed, *self._draining.values()}
        if adapter not in self._draining and (others := [s for s in self._slots if s not in taken]):
            self._draining[adapter] = min(others, key=lambda slot: slot.holders)
        return False

    def claim(self, adapter: Adapter) -> bool:
        """Keeps a slot for it in this round, and returns whether a request can use it now."""
        if not self.may_have(adapter):
            return False
        self.prefetch(adapter)
        self._claimed.add(slot := self._by_adapter[adapter])
        return not slot.is_loading

    def prefetch(self, adapter: Adapter) -> None:
        """Has it loaded if a slot is spare."""
        if adapter not in self._by_adapter and (slot := self._spare()):
            self._empty(slot)
            slot.adapter, slot.is_loading, self._by_adapter[adapter] = adapter, True, slot
            self._touch(slot)
            self._loads.append((slot.number, adapter))

    def take_loads(self) -> list[tuple[int, Adapter]]:
        """Returns the loads to start. Each must be answered by `loaded`."""
        loads, self._loads = self._loads, []
        return loads

    def loaded(self, number: int, *, has_failed: bool) -> None:
        slot = self._slots[number]
        slot.is_loading = False
        if has_failed:
            self._empty(slot)

    def hold(self, request: Request) -> None:
        if request.adapter is not None:
            slot = self._by_adapter[request.adapter]
            assert not slot.is_loading
            slot.holders += 1
            request.adapter_slot = slot.number

    def release(self, request: Request) -> None:
        if request.adapter is not None:
            slot, request.adapter_slot = self._slots[request.adapter_slot], NONE
            slot.holders -= 1
            self._touch(slot)

    def _spare(self) -> _Slot | None:
        idle = (s for s in self._slots if not (s.holders or s.is_loading or s in self._claimed))
        return min(idle, key=lambda slot: slot.last_used, default=None)

    def _touch(self, slot: _Slot) -> None:
        slot.last_used = self._uses = self._uses + 1

    def _empty(self, slot: _Slot) -> None:
        if slot.adapter is not None:
            del self._by_adapter[slot.adapter]
        slot.adapter, slot.last_used = None, 0
