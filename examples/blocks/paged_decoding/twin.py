"""paged_decoding.cube in Triton, for contiguous tensors. It gathers several pages at a time."""

import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"N": n}, num_warps=warps, num_stages=stages)
    for n, warps, stages in [(32, 2, 5), (32, 4, 3), (64, 4, 2), (64, 4, 3), (64, 4, 5), (128, 4, 2), (128, 8, 3)]
]


@triton.jit
def paged_decoding_kernel(
    q, k, v, table, lengths, out, scale, table_width,
    GROUP: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr, SIZE: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    key_head, key_heads, sequence = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    rows, along, length = tl.arange(0, ROWS)[:, None], tl.arange(0, SIZE)[None, :], tl.load(lengths + sequence)
    heads = ((sequence * key_heads + key_head) * GROUP + rows) * SIZE + along
    queries = tl.load(q + heads, rows < GROUP, 0.0)
    largest = tl.full((ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, SIZE), tl.float32)
    for start in range(0, length, N):
        keys = start + tl.arange(0, N)
        pages = tl.load(table + sequence * table_width + keys // SLOTS, keys < length, 0).to(tl.int64)
        at = ((pages * key_heads + key_head) * SLOTS + keys % SLOTS)[:, None] * SIZE + along
        scores = tl.where(keys[None, :] < length, tl.dot(queries, tl.load(k + at).T), -float("inf"))
        following = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, kept = tl.exp2(scores * scale - following[:, None]), tl.exp2(largest - following)
        total, largest = total * kept + tl.sum(weights, 1), following
        sums = tl.dot(weights.to(queries.dtype), tl.load(v + at), sums * kept[:, None])
    tl.store(out + heads, sums / total[:, None], rows < GROUP)


def paged_decoding(q, k, v, table, lengths, out, scale, config):
    _, key_heads, slots, size = k.shape
    group = q.shape[1] // key_heads
    sizes = table.shape[1], group, max(triton.next_power_of_2(group), 16), slots, size
    paged_decoding_kernel[key_heads, len(q)](q, k, v, table, lengths, out, scale, *sizes, **config.all_kwargs())
