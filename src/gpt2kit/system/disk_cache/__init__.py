"""The folder of compiled kernels and prepared weights. All of it can be deleted, and is then rebuilt.

The cache never changes an answer. Callers key an entry by all that it was made from, their own code
included, and nothing is used until it has matched its checksum.
"""

from gpt2kit.system.disk_cache.arrays import Arrays, Builder, cached_arrays
from gpt2kit.system.disk_cache.entries import (
    cache_folder,
    cached_json,
    digest,
    read_entry,
    source_digest,
    write_entry,
)

__all__ = [
    "Arrays",
    "Builder",
    "cache_folder",
    "cached_arrays",
    "cached_json",
    "digest",
    "read_entry",
    "source_digest",
    "write_entry",
]
