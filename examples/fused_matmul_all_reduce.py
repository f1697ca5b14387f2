"""A tensor-parallel matrix product that reduces one tile while computing the next.

Run it with `hcomm run -n 3 examples/fused_matmul_all_reduce.py`.
"""

import numpy as np

import hcomm

TILES, TILE_ROWS, INNER, COLUMNS = 8, 64, 384, 512

random = np.random.default_rng(0)
left = random.standard_normal((TILES * TILE_ROWS, INNER), np.float32)
right = random.standard_normal((INNER, COLUMNS), np.float32)

with hcomm.init() as comm:
    share = slice(comm.rank, None, comm.size)  # Each rank has some of the inner axis.
    own_left, own_right = left[:, share].reshape(TILES, TILE_ROWS, -1), right[share]
    tiling = hcomm.Tiling(collective="all_reduce", dtype=np.float32, tile_shape=(TILE_ROWS, COLUMNS), tile_count=TILES)
    context = hcomm.alloc_com_resource_by_tiling(comm, tiling)

    reductions = []
    for tile in range(TILES):
        np.matmul(own_left[tile], own_right, out=context.windows_in[comm.rank][tile])
        reductions.append(context.run(tile))
    for reduction in reductions:
        reduction.wait()

    np.testing.assert_allclose(context.windows_out[comm.rank].reshape(-1, COLUMNS), left @ right, atol=1e-3)
    print(f"rank {comm.rank}: all {TILES} tiles are correct")
