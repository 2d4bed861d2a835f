"""All that knows the store's older formats.

- `marker` raises a store's format when a process first writes to it.
- `layout_1` gives a store of format 1 the commits and manifests of later formats.
- `commits` reads a partition's state in any format, through `state_1`, `engine_1` and `state_2`.
- `pasts` builds from the journal what formats 1 and 2 did not remember of the time served.
"""
