"""The Ray backend. No other package imports Ray at run time.

Each asyncdag actor lives inside a Ray actor, its *shell*, which creates the `ActorProcess` and gives it the event loops
that Ray made for the concurrency groups. The shell has one more group, `CONTROL_GROUP`, which receives control calls
and `.remote()` calls even while the user's loops are blocked. Other processes reach a shell through a `RayRef`.

Some terms here are Ray's. A *Ray node* is one machine of the cluster, and the *raylet* is the process that manages it.
The *Ray driver* is the process that runs the user's script, and a *worker* is a process that Ray starts for an actor or
a task. The *GCS* is Ray's central store of cluster metadata.

Actors and the cluster:

- `backend.py`, `actor_ref.py` and `shell.py` define `RayBackend`, `RayRef` and `Shell`.
- `cluster.py` lists the actors of all jobs and says why one has no room. `discovery.py` finds a Ray to list them in.
- `group_loops.py` repairs a race in how Ray starts the loops of concurrency groups.
- `deaths.py` interprets the errors that report an actor's death. `placement.py` manages meshes' placement groups.
- `embedded.py` starts a private Ray, and `reaper.py` ends its leftover processes. `output.py` waits at shutdown for
  what workers have printed.
- `connections.py` identifies this process's connection to Ray, and `forks.py` keeps child processes from holding it.
- `private.py` wraps every private Ray API that the project uses.

Ordering `.remote()` calls. Ray delivers an asyncio actor's calls in any order. So `submissions.py` numbers the calls in
the caller and reports which have ended, and `callers.py` restores their order in the actor.

Ray DAGs. `dags.py` translates Ray's DAG nodes into asyncdag nodes, `dag_calls.py` makes the Ray calls for those nodes,
and `tasks.py` wraps a task's function so that it uses our pickler.

Pickling *by value*. A worker cannot import a class that is defined in a script, a notebook or a test module, so the
class's code is pickled, along with the variables that the code uses. That pickle is the class's *definition*. The aim
is for such a class to behave as it would if it were importable:

- `pickler.py` and `base_pickler.py` extend Ray's cloudpickle. `encoded_values.py` makes Ray's own calls use them.
- `received_classes.py` decodes a definition. With `class_registry.py`, a sender makes each definition only once, and a
  receiver decodes it only once.
- `importable.py` decides which modules workers can import. `sources.py` gives them the modules beside the script.
- `locations.py` lists the places that hold a class's state. `class_watch.py` detects changes to that state in the
  sender, with the help of `fingerprints.py`, and `revisions.py` applies the changes in a receiver.
- `statements.py` and `origins.py` find the variables that an import statement bound. A receiver imports those itself.
- `enums.py` and `reducers.py` handle objects that cloudpickle copies wrongly, or not at all.
- `main_module.py` lets plain `pickle` find a script's classes in a worker, and `child_processes.py` passes those
  classes on to the processes that an actor spawns.
"""
