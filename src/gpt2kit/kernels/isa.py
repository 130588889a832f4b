"""The instruction set that Numba compiles for, and the choices that follow from it."""

from gpt2kit.kernels.compiler import assembly_of, target

IS_X86 = target().triple.startswith("x86_64")
IS_ARM = target().triple.startswith(("aarch64", "arm64"))
FEATURES = frozenset(flag[1:] for flag in target().features.split(",") if flag.startswith("+"))
HAS_HALF = IS_ARM or "f16c" in FEATURES  # conversions to and from float16

# A sum of 16 byte products. If LLVM may use Arm's dot product, it does so here by itself.
_BYTE_SUM = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @byte_sum(<16 x i8> %x, <16 x i8> %y) {
  %wide_x = sext <16 x i8> %x to <16 x i32>
  %wide_y = sext <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %wide_x, %wide_y
  %total = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %total
}
"""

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
elif IS_ARM and "sdot" in assembly_of(_BYTE_SUM):
    BYTE_DOT = "sdot"
else:
    BYTE_DOT = "plain"

HAS_INT16_DOT = IS_X86  # whether 16-bit products are faster than float32's. NEON has no such instruction
# AMD's Zen has twice as many vector units that add as units that multiply. See `winograd.py`.
USES_WINOGRAD = BYTE_DOT == "vnni" and REGISTER_BITS == 512 and target().processor.startswith("znver")

# x86 multiplies unsigned bytes by signed ones, so one side gets a zero point, which is taken off the sums.
ACTIVATION_ZERO = 128 if BYTE_DOT == "vnni" else 0
WEIGHT_ZERO = 128 if BYTE_DOT == "pairs" else 0

# How many places in memory a thread prefetches from at once. Zen 3 reads faster from four than from one.
STREAMS = 1 if REGISTER_BITS == 512 else 4
