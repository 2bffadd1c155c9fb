"""Private API of NumPy."""

#: The attribute of a `memmap` with the mapped file, which only holds the array's values.
MEMMAP_BOOKKEEPING = frozenset({"_mmap"})
