"""What the estimate of memory must know of the kernels. Nothing here imports Paddle."""

# Portable attention takes longer rows a block of queries at a time, and keeps none of their scores.
QUERY_BLOCK = 1024


def suits_flash_attention(head_dim: int) -> bool:
    return head_dim % 8 == 0 and head_dim <= 256
