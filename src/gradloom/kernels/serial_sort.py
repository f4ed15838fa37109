"""Sorting and selecting for a CPU, where one element at a time beats gathering into vectors."""

from gradloom.graph.dtypes import int32, int64
from gradloom.graph.scalar import at_most, ceil_div
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand

# A shorter row does not pay for the counters of a radix sort.
SHORTEST_SORTED = 32
MOST_SELECTED = 128
_BITS, _RADIX = 8, 256
_VECTORS_AT_A_GLANCE = 4


def radix_sort(
    k: Program,
    keys: Access,
    spares: tuple[Access, Access],
    results: tuple[Access | None, Access],
    height: Value,
) -> None:
    """A byte at a time, the lowest first, between the two sides of `spares[program]`."""
    (program,), (rows, length), digits = k.position, keys.shape, keys.dtype.itemsize
    counts = k.scratch(digits, _RADIX, int64)

    def digit_of(key: Value, digit: Value | int) -> Value:
        # Negative keys come first.
        sign = k.value(digit == digits - 1, keys.dtype) << _BITS - 1
        return k.value((key >> k.value(digit * _BITS, keys.dtype) ^ sign) & _RADIX - 1, int64)

    for row in k.range(*k.span(program, height, rows)):
        for at in k.lanes(digits * _RADIX):
            counts[0, at] = 0
        for at in k.range(length):
            spares[0][program, 0, at], spares[1][program, 0, at] = (key := keys[row, at]), at
            for n in range(digits):
                counts[n, digit_of(key, n)] += 1
        side = k.variable(0, uniform=True)
        for digit in k.range(digits):
            # Small numbers, such as ids, agree in their high bytes.
            with k.when(counts[digit, digit_of(keys[row, 0], digit)] != length):
                total, source = k.variable(0, uniform=True), side.get()
                for at in k.range(_RADIX):
                    count, counts[digit, at] = counts[digit, at], total
                    total += count
                for at in k.range(length):
                    key, place = (spare[program, source, at] for spare in spares)
                    slot = counts[digit, bucket := digit_of(key, digit)]
                    counts[digit, bucket] = slot + 1
                    for spare, value in zip(spares, (key, place)):
                        spare[program, 1 - source, slot] = value
                side.set(1 - source)
        for spare, out in zip(spares, results):
            for at in k.lanes(length) if out is not None else ():
                out[row, at] = spare[program, side.get(), at]  # type: ignore[index]


def sort(launcher: Launcher, keys: Operand, ordered: Operand | None, places: Operand) -> None:
    rows, length = keys.shape
    height = ceil_div(rows, 4 * launcher.target.parallelism)
    shape, types = (
        (ceil_div(rows, height), 2, length),
        (keys.dtype, int32 if length < 2**31 else int64),
    )
    spares = tuple(launcher.temporary(shape, dtype) for dtype in types)
    arguments = keys, spares, (ordered, places), height
    launcher.launch(radix_sort, shape[:1], *arguments, cycles=30 * keys.numel)


def insert_smallest(k: Program, keys: Access, places: Access, height: Value, steps: Value) -> None:
    """Keeps the smallest so far in order. Soon, few stretches of a row hold one that beats them."""
    (rows, length), count = keys.shape, places.shape[1]
    best, found = (k.scratch(1, MOST_SELECTED, dtype) for dtype in (keys.dtype, int64))

    def insert(key: Value, place: Value, held: Value) -> None:
        """Into the first `held`, of which the last is dropped if they are all that are wanted."""
        slot = k.search(0, held, steps, lambda n: best[0, n] <= key)
        last = at_most(held, count - 1)
        for step in k.range(last - slot):
            for tile in best, found:
                tile[0, last - step] = tile[0, last - step - 1]
        best[0, slot], found[0, slot] = key, place

    for row in k.range(*k.span(k.position[0], height, rows)):
        for place in k.range(count):
            insert(keys[row, place], place, place)
        for start in k.range(count, length, glance := _VECTORS_AT_A_GLANCE * k.width):
            stop = at_most(start + glance, length)
            with k.when(k.min(keys[row, at] for at in k.lanes(start, stop)) < best[0, count - 1]):
                for place in k.range(start, stop):
                    with k.when((key := keys[row, place]) < best[0, count - 1]):
                        insert(key, place, count)
        for rank in k.lanes(count):
            places[row, rank] = found[0, rank]


def selects(length: int, count: int) -> bool:
    return length < SHORTEST_SORTED or count <= min(MOST_SELECTED, length // 8)


def smallest(launcher: Launcher, keys: Operand, places: Operand) -> None:
    (rows, length), count = keys.shape, places.shape[1]
    height, cycles = ceil_div(launcher.target.grain, length), keys.numel + 200 * places.numel
    arguments = keys, places, height, count.bit_length()
    launcher.launch(insert_smallest, (ceil_div(rows, height),), *arguments, cycles=cycles)
