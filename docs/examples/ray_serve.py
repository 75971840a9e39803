"""Runs hdcc's server as replicas on Ray Serve, behind one address.

    pip install ".[serve]" "ray[serve]"
    python docs/examples/ray_serve.py model.hdc --replicas 2

A reply depends only on the model, the request and its seed. So any replica may take any request,
and a client that retries after a replica has died gets the reply that it would have had.

Ray starts on this machine, unless RAY_ADDRESS names a cluster. There every node needs the model at
the same path, and `--host 0.0.0.0` needs a key in HDCC_API_KEY. Ray opens ports of its own, some
on every interface, which that key does not guard: run it only on a network that you trust.
"""

import argparse
import os
from contextlib import suppress
from pathlib import Path

import ray
from hdcc.runtime import load_whole
from hdcc.tools.server import create_app
from ray import serve

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model", type=Path)
parser.add_argument("--replicas", type=int, default=2)
parser.add_argument("--threads", type=int, default=1, help="for each replica")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=8080)
options = parser.parse_args()

path, api_key = options.model.resolve(), os.environ.get("HDCC_API_KEY")
is_local = options.host in ("127.0.0.1", "localhost")
if not (is_local or api_key):
    parser.error(f"other machines can reach {options.host}: set HDCC_API_KEY")


def application():
    """Each replica calls this, and so has its own model, scheduler and KV cache."""
    model = load_whole(path, threads=options.threads)
    hosts = [] if is_local else ["*"]
    return create_app(model, name=path.stem, api_key=api_key, allowed_hosts=hosts)


# A replica batches up to 64 replies, and by default Ray would give it only a few at a time.
@serve.deployment(
    num_replicas=options.replicas,
    max_ongoing_requests=64,
    ray_actor_options={"num_cpus": options.threads},
    logging_config={"enable_access_log": False},
)
@serve.ingress(application)
class Replica:
    pass


os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
ray.init(include_dashboard=False)
serve.start(http_options={"host": options.host, "port": options.port})
with suppress(KeyboardInterrupt):
    serve.run(Replica.bind(), blocking=True)
