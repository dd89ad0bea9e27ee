"""The fixes that users keep: prefetching, a decode cache, and decoding on Ray."""

from unstall.pipeline.cache import CacheStats, DecodeCache, UncacheableSample
from unstall.pipeline.prefetch import Prefetch
from unstall.pipeline.ray_loader import RayLoader

__all__ = ["CacheStats", "DecodeCache", "Prefetch", "RayLoader", "UncacheableSample"]
