"""The first program that anybody writes. Run it under `shardvan launch -w 4 -s 2`.

Its argument is a folder to save in.
"""

import sys

import numpy as np
import shardvan as sv

with sv.init() as node:
    x = np.full((10, 4), node.rank + 1, np.float32)
    t = node.tensor("x", shape=(10, 4), dtype="float32")
    t.push_pull(x).wait()
    assert (x == 10).all()

    whole = np.arange(40, dtype=np.float32).reshape(10, 4)
    partial = sv.Layout(sv.Mesh([0, 1, 2, 3]), [sv.Partial("max")])
    tiles = sv.Layout(sv.Mesh([[0, 1], [2, 3]]), [sv.Shard(0), sv.Replicate()])
    mine = np.empty(tiles.local_shape(t.shape, node.rank), np.float32)
    t.push(whole * (node.rank + 1), partial).wait()
    t.pull(mine, tiles).wait(timeout=10)
    assert (mine == np.split(whole * 4, 2)[node.rank // 2]).all()

    w = node.tensor("w", shape=(10, 4), dtype="float32", optimizer=sv.Adam(lr=1e-3))
    w.assign(np.zeros((10, 4), np.float32)).wait()
    w.push(x).wait()
    w.pull(x).wait()
    assert np.allclose(x, -1e-3)
    node.save(sys.argv[1]).wait()
    w.push(x).wait()
    node.load(sys.argv[1]).wait()
    again = np.empty_like(x)
    w.pull(again).wait()
    assert (again == x).all()
    node.barrier()

assert "torch" not in sys.modules
