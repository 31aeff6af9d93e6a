"""The dynamic engine, which runs graphs whose function is an `async def` or an async generator.

Such an *awaiting function* runs once in each execution, so the graph's nodes are not known in advance. The engine
collects the nodes as they are bound, and runs them in groups, each like a small fixed graph. For example:

    text = loader.load.bind(path)        # The function keeps this node, so its value has to stay available.
    if await judge.check.bind(parser.parse.bind(text)):     # Nothing but `check` can ever read `parse`.
        return store.save.bind(text)

Each `.bind` gives the function a `Node`, and adds a `Step` to the *bind buffer*. At the next await, the buffer is *cut*
into *subgraphs*: groups of steps of which only the last can be used from outside. Here those are [load], [parse, check]
and later [save]. The library keeps no reference to a `Node`, so a finaliser tells it which nodes the function has
dropped. Each subgraph makes attempts at an ordinary plan, which is cached by the subgraph's *shape*.

Values go from actor to actor, and reach the function only where it awaits them. A subgraph that brings values to the
function has a `Delivery`, and one that is made for that purpose is a *fetch*. A result that may be read later, such as
`text`, is a *held value*: the loop that made it keeps it. A subgraph that reads a held value is a *reader* of that
*source*, and its plan has a *recall node* on the holding loop, which sends the value along ordinary edges.

Each run of the function has one `Scheduler`. An event, such as the end of an attempt or a dropped node, puts a subgraph
in the scheduler's queue, and `Subgraph.advance` then takes it to its next state. After a failure, the `RetryHandler`
works out which subgraphs run again. The function itself never does, and an execution never mixes two results of a node.

    driver, function_run     take an execution from admission to its result, and run its function
    executor                 what a graph's executions share: admission, and the cache of plans
    binder, step             `.bind`, and the library's record of one bound node
    foreign_nodes            converts the nodes that Ray's own `.bind` has made
    nodes, waits             the nodes that the function holds; awaiting them, and iterating over streams
    bind_buffer              cuts the steps into subgraphs, each assembled by a `subgraph_builder`
    scheduler                the queue of subgraphs with work to do, and the state that they share
    subgraph, states         a subgraph's life cycle, and its transition table
    sender, keys             start a subgraph's attempt, once any routing keys that are nodes have values
    delivery, held_value     a subgraph's result on its way to the function, or kept for later readers
    retries                  recovery from a failed attempt or a lost value
    early_readers            sends readers again when their source moves to another replica
    give_up, failures        final failures, and whether the function has dealt with them
    node_key_graph           runs a fixed graph on this engine, if one of its routing keys is a node
    generators, task_groups  work around asyncio's closing of async generators, and a bug in `TaskGroup`
"""
