"""The calling side: graphs, handles, their executions, and the deployments that those run on."""
