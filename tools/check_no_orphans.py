"""Kills the local server, as a crash would, and fails if any process of its own outlives it."""

import sys

import psutil

from vlplat import Client

with Client() as client:
    [model] = client.list_models()
    [replica] = client.replicas(model.id)
server = psutil.Process(replica.pid).parent()
if "vlplat" not in " ".join(server.cmdline()) or "serve" not in server.cmdline():
    sys.exit(f"The replica's parent is not the server: {server.cmdline()}")
descendants = server.children(recursive=True)
server.kill()
if orphans := psutil.wait_procs(descendants, timeout=20)[1]:
    sys.exit(f"These outlived the server: {[process.cmdline() for process in orphans]}")
print(f"All {len(descendants)} processes ended with the server.")
