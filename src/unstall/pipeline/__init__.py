"""The fixes that users keep: prefetching, a decode cache, and decoding on Ray."""

from unstall.pipeline.cache import CacheStats, DecodeCache
from unstall.pipeline.prefetch import Prefetch
from unstall.pipeline.ray_loader import RayLoader
from unstall.pipeline.sample_codec import UncacheableSample

__all__ = ["CacheStats", "DecodeCache", "Prefetch", "RayLoader", "UncacheableSample"]
