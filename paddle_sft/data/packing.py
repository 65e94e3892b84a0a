"""Grouping examples into packs of at most `capacity` tokens. A pack is a list of indices."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Sequence

# Best fit is good enough if it needs no more than this, over the packs that the tokens would fill.
_GOOD_ENOUGH = 1.003
# The search for a pack's last examples looks at about this many.
_CANDIDATES = 128


def pack_tightly(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best fit leaves gaps where no example is short. Then filling one pack at a time may need fewer."""
    # A pair may be longer than a pack, which it then has to itself.
    lengths = [min(length, capacity) for length in lengths]
    packs = pack_best_fit(lengths, capacity)
    if len(packs) - 1 < _GOOD_ENOUGH * sum(lengths) / capacity:
        return packs
    return min(packs, _pack_one_by_one(lengths, capacity), key=len)


def pack_in_order(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    packs: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room:
            packs.append([])
            room = capacity
        packs[-1].append(index)
        room -= length
    return packs


def pack_best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Longest first, each into the fullest pack that has room for it."""
    packs: list[list[int]] = []
    packs_with_room: dict[int, list[list[int]]] = defaultdict(list)
    # The distinct amounts of room, sorted: never more than `capacity`, however many packs there are.
    rooms: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        place = bisect_left(rooms, lengths[index])
        if place == len(rooms):
            room = capacity
            packs.append(pack := [])
        else:
            room = rooms[place]
            pack = packs_with_room[room].pop()
            if not packs_with_room[room]:
                del rooms[place]
        pack.append(index)
        room -= lengths[index]
        if not packs_with_room[room]:
            insort(rooms, room)
        packs_with_room[room].append(pack)
    return packs


def _pack_one_by_one(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    waiting: dict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(lengths))):
        waiting[lengths[index]].append(index)
    available, packs = sorted(waiting), []
    while available:
        pattern = _fullest_pattern(available, waiting, capacity)
        # Used as often as it can be, so that the number of searches does not grow with the rows.
        for _ in range(min(len(waiting[length]) // times for length, times in pattern.items())):
            packs.append([waiting[length].pop() for length in pattern.elements()])
        for length in pattern:
            if not waiting[length]:
                del available[bisect_left(available, length)]
    return packs


def _fullest_pattern(available: list[int], waiting: dict[int, list[int]], capacity: int) -> Counter[int]:
    """The longest example, and the lengths that come closest to filling the rest of its pack."""
    pattern, room = Counter([available[-1]]), capacity - available[-1]
    fitting = available[: bisect_right(available, room)][::-1]
    # Bit n of `sums[i]` is set if some of the first i candidates add up to n.
    candidates, sums, within_room = [], [1], (2 << room) - 1
    for length in fitting[:: len(fitting) // _CANDIDATES + 1]:
        for _ in range(min(len(waiting[length]) - pattern[length], room // length)):
            candidates.append(length)
            sums.append((sums[-1] | sums[-1] << length) & within_room)
        if sums[-1] >> room:
            break
    total = sums[-1].bit_length() - 1
    for length, before in zip(candidates[::-1], sums[-2::-1], strict=True):
        if not before >> total & 1:
            pattern[length] += 1
            total -= length
    return pattern
