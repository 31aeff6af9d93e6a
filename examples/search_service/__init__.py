"""Retrieval over a folder of text files, and generation from what it finds, served over HTTP.

`make search` runs `python -m examples.search_service [FOLDER]`, and `--help` lists that command's other options. The
service reads the folder once, at start-up. Each request then goes through these steps, in `graphs.py`:

1. On a hit in the cache, the function goes straight to the last step.
2. all-MiniLM-L6-v2, on a pool of batched actors, embeds the question, for the index to find the 20 nearest passages.
3. ms-marco-MiniLM-L6-v2 scores each passage, spread over another pool. Past `--patience` seconds, the index's order
   stands.
4. distilgpt2 continues the passages and the question. It is small, so expect fluent text and not a true answer.

The routes are in `app.py`:

    /answer     server-sent events: `sources`, a `token` for each piece, then `done` or `error`
    /search     the sources alone, as JSON: `cached`, `reranked`, and `hits` with `score`, `file`, `line` and `text`
    /generate   the tokens alone, continuing `q`
    /health     each replica's state, with 503 if a pool has none that is ready
    /metrics    the metrics, for Prometheus
    POST /roll  loads the reranker again from `--reranker`, one replica at a time, for anyone who can reach the port

The example also shows how a service copes with real traffic:

- Each actor's log lines carry the request's `X-Request-ID`, through `asyncdag.propagate`. The service gives an id to a
  request that has none.
- When a client disconnects, the service stops generating text for that client.
- When an actor dies, the actor restarts and its nodes run again, at most twice for one request. After that, `/search`
  answers 503. A stream that has already sent a token is not retried, and ends with `error`.
- A request beyond `--max-in-flight` and `--max-waiting` gets a 429.
- On `SIGTERM`, the service refuses new requests, gives running requests 30 s to finish, and stops its actors.
- A query that is empty or longer than 512 bytes gets a 422 with the reason.
"""
