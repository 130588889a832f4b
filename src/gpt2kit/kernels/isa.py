"""The instruction set that Numba compiles for, and the choices that follow from it."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

_chosen = vars(config)["CPU_FEATURES"]  # by NUMBA_CPU_FEATURES
_flags = get_host_cpu_features() if _chosen is None else _chosen
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_HALF = not IS_X86 or "f16c" in FEATURES  # conversions to and from float16

# A vector is 16 floats everywhere; LLVM splits it over 1, 2 or 4 registers. So all processors share
# one weight layout and one order of summing, and differ only in how many sums they hold at once.
LANES = 16
PANEL = 4 * LANES  # matrices are stored in panels of this many columns
CACHE_LINE = 64  # bytes

REGISTER_BITS = 512 if "avx512bw" in FEATURES else 256 if "avx2" in FEATURES else 128

# How many vectors wide a tile is, if it has one row, two rows and so on.
TILE_VECTORS: tuple[int, ...] = (4, 2, 1, 1, 1, 1)
if REGISTER_BITS == 512:
    TILE_VECTORS = (4, 4, 4, 4, 4, 4)
elif REGISTER_BITS == 128 and IS_X86:
    TILE_VECTORS = (2, 1)

# The instruction that multiplies bytes and sums them in fours.
if REGISTER_BITS > 128 and ("avx512vnni" if REGISTER_BITS == 512 else "avxvnni") in FEATURES:
    BYTE_DOT = "vnni"
elif "ssse3" in FEATURES:
    BYTE_DOT = "pairs"
elif "dotprod" in FEATURES or (platform.system() == "Darwin" and not IS_X86):
    BYTE_DOT = "sdot"  # LLVM lists no features for Apple's processors, all of which have it
else:
    BYTE_DOT = "plain"

# x86 multiplies unsigned bytes by signed ones, so one side gets a zero point, which is taken off the sums.
ACTIVATION_ZERO = 128 if BYTE_DOT == "vnni" else 0
WEIGHT_ZERO = 128 if BYTE_DOT == "pairs" else 0

# How many places in memory a thread prefetches from at once. Zen 3 reads faster from four than from one.
STREAMS = 1 if REGISTER_BITS == 512 else 4
