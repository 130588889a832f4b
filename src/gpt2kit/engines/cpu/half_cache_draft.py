"""The draft model of a float32 engine."""

from gpt2kit.engines.cpu.kv_cache import PagedCache
from gpt2kit.engines.cpu.runner import CacheSlot, Runner, checked_cache
from gpt2kit.engines.protocol import KVCache


class HalfCacheDraft(Runner):
    """A draft model for float32 caches. It reads float16 copies of them, as a long cache is slow to read."""

    def _written(self, cache: KVCache) -> PagedCache:
        original = self._original(cache)
        original.half_copy = original.half_copy or PagedCache(self._pages, original.capacity)
        return original.half_copy

    def _original(self, cache: KVCache) -> PagedCache:
        return checked_cache(cache, self._pages.shape._replace(item_bytes=4))

    def _place(self, cache: KVCache, count: int) -> CacheSlot:
        original, copy = self._original(cache), self._written(cache)
        copied = min(copy.length, original.length)
        copy.length = original.length + count
        copy.reserve(copied, copy.length)
        if copied < original.length:
            original.reserve(original.length, original.length)
        return CacheSlot(original.length, copy.table_address, original.table_address, copied)
