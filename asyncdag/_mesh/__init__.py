"""Meshes: groups of actors that run every call together, as the ranks of one model (SPMD).

To the rest of the library, a mesh is one actor: its rank 0, the *leader*. Handles, links and plans all point at the
leader. The leader starts the other ranks, the *followers*, and owns them, so they end when it does. To restart the
mesh, the leader kills the followers and then itself, which is called a *collapse*. Ray restarts the leader, and the new
incarnation starts new followers.

The backend does not construct the user's class directly. The instance in each rank's actor is a `Leader` or a
`Follower`, whose lifespan sets torchrun's environment variables, joins the process group, and only then makes the
user's object. The worker layer knows these two classes only as `_runtime.ranks.Rank`.

A *mesh call* is one call run on all ranks:

1. A caller's node arrives at the leader's loop like any other, but a relay runs in place of the user's method. One
   limiter admits one relay call at a time, so all ranks see the same order.
2. The `Distributor` makes each rank's arguments from the node's inputs, and resolves `scatter`.
3. A `MeshCall` makes an attempt at a small plan that has a partition on every rank, with the leader as its caller (see
   `_plan.ranks`).
4. The mesh call ends when every rank has left the method. The ranks' results, still encoded, become the node's result.

When one rank raises or dies, the others may block for ever in a collective, and so may the leader's loop. So the
`Supervisor` handles faults on the leader's service loop, and followers report to it by control calls, not over links.
The supervisor tells the caller of an exception at once, gives the other ranks a grace period to leave the call, and
collapses the mesh if they do not.

The modules:

- `launcher`: the public `mesh` function, which checks the options and starts the leader.
- `typed_mesh`: the type of a mesh's handle, for type checkers.
- `ranks`: what every rank does, `Follower`, and the public `current_mesh`.
- `leader`: `Leader`, which places, starts and stops the followers.
- `mesh_calls` and `distributor`: running a mesh call, and preparing its arguments.
- `supervisor`: detecting faults, and the collapse.
- `environment`, `torch_group` and `store_port`: torchrun's variables, the `torch.distributed` group, and the port of
  its store.
"""
