"""The `asyncdag` command, which shows a running cluster from another terminal.

Each subcommand is a module that is listed in `main.SUBCOMMANDS`, and that has two functions. `add_parser(subparsers)`
declares the subcommand's arguments, and stores `run` among their defaults. `run(arguments)` does the work, and may be a
coroutine function. To fail with a message of one line, `run` raises `asyncdag.Error`.

No module here imports Ray, which is loaded only once a subcommand looks for a cluster.

Modules:

    main                parses the arguments, runs the subcommand, and sets the exit status
    output              prints tables, lines and JSON, and escapes users' text
    cluster             the options of the subcommands that look at a cluster
    actors, calls, top  the subcommands that look at a cluster
    runs                the subcommand that looks into a store
"""
