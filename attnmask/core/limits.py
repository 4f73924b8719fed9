"""The largest calls that attnmask takes. They keep token, row and block indices within 32 bits."""

from torch import Tensor

MAX_HEAD_SIZE = 512  # in the kernels; the torch backend takes any
MAX_LENGTH = 2**27
MAX_QUERY_ROWS = 2**29
MAX_KEY_ROWS = 2**34


def check_lengths(q_len: int, kv_len: int) -> None:
    if q_len > MAX_LENGTH or kv_len > MAX_LENGTH:
        raise ValueError(f"A row holds at most {MAX_LENGTH} tokens, got {q_len} queries and {kv_len} keys. Split it.")


def check_sizes(q: Tensor, k: Tensor) -> None:
    """Runs inside the op: in traced code, each comparison would bound the range of a dynamic size."""
    batch, heads, q_len, _ = q.shape
    kv_len = k.shape[2]
    check_lengths(q_len, kv_len)
    if batch * heads * q_len > MAX_QUERY_ROWS or batch * heads * kv_len > MAX_KEY_ROWS:
        raise ValueError(
            f"batch x heads x length is at most {MAX_QUERY_ROWS} for queries and {MAX_KEY_ROWS} for keys, got "
            f"q {list(q.shape)} and k {list(k.shape)}. Split the batch."
        )
