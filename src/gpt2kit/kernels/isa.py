"""What the processor that Numba compiles for can do."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

_chosen = vars(config)["CPU_FEATURES"]  # by NUMBA_CPU_FEATURES
_flags = get_host_cpu_features() if _chosen is None else _chosen
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

# A vector is 16 floats everywhere; LLVM splits it over 1, 2 or 4 registers. So all processors share
# one weight layout and one order of summing, and differ only in how many sums they hold at once.
LANES = 16
PANEL = 4 * LANES  # matrices are stored in panels of this many columns

REGISTER_BITS = 512 if "avx512bw" in FEATURES else 256 if "avx2" in FEATURES else 128
# How many vectors wide a tile is, if it has one row, two rows and so on.
TILE_VECTORS = (
    (4,) * 6 if REGISTER_BITS == 512 else (2, 1) if IS_X86 and REGISTER_BITS == 128 else (4, 2, 1, 1, 1, 1)
)
TILE_ROWS = len(TILE_VECTORS)

if REGISTER_BITS > 128 and ("avx512vnni" if REGISTER_BITS == 512 else "avxvnni") in FEATURES:
    BYTE_DOT = "vnni"
elif "ssse3" in FEATURES:
    BYTE_DOT = "pairs"
else:
    # LLVM lists no features for Apple's processors, all of which have the instruction.
    is_apple = platform.system() == "Darwin" and not IS_X86
    BYTE_DOT = "sdot" if "dotprod" in FEATURES or is_apple else "plain"

# x86 multiplies unsigned bytes by signed ones, so one side gets an offset, which is taken off the sums.
# Without VNNI, two products must add up within 16 bits: `rows.py` keeps each pair of activations small.
ACTIVATION_OFFSET = 128 if BYTE_DOT == "vnni" else 0
WEIGHT_OFFSET = 128 if BYTE_DOT == "pairs" else 0
BYTE_TILE_ROWS = min(TILE_ROWS, 4) if BYTE_DOT in ("pairs", "plain") else TILE_ROWS  # they need spares

# How many places in memory a thread fetches from at once. Zen 3 reads a tenth faster from four than from one.
STREAMS = 1 if REGISTER_BITS == 512 else 4
HAS_HALF = not IS_X86 or "f16c" in FEATURES
