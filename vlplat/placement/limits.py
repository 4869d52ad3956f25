"""The bounds that a replica keeps to, and that the planner therefore counts on."""

BLOCK_SIZE = 16  # tokens
MAX_RUNNING = 256
# A step's tokens: enough to keep the device's multipliers busy, few enough that streams keep moving.
HOST_STEP_TOKENS = 256
CARD_STEP_TOKENS = 2048
GROUP_SLOTS = 8192  # of the KV cache, that one attention call gathers for several sequences
LOADERS = 2  # threads that read and pack the decoder's layers
IMAGE_WORKERS = 2
PIXEL_CACHE_BYTES = 256 * 2**20
FEATURE_CACHE_BYTES = 512 * 2**20  # at most
WIDENED_WEIGHTS = 2**25  # of a 4-bit matrix at once, on a card
SAMPLED_ROWS = 16  # of logits, that a card works on at once
GRAPH_BLOCKS = 2**19  # that the sequences of a replayed step may hold in all
# Inputs that share a scale, under --quantize. The compiled kernels count on the first.
INT8_GROUP, INT4_GROUP = 128, 64
