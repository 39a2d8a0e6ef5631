"""A real Ray cluster on loopback, which contacts nothing else. The benchmarks use it too."""

import os
import secrets
import shutil
import tempfile
from contextlib import contextmanager
from unittest import mock

# Ray reads these when it is imported. The first keeps every node and client on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112, or other tests would starve the shards

import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster


def add_node(cluster, cpus):
    return cluster.add_node(num_cpus=cpus, node_ip_address="127.0.0.1", include_dashboard=False)


@contextmanager
def loopback_cluster(head_cpus):
    # With the dashboard and the statistics off, a head still starts the dashboard's process, and
    # that asks the clouds' metadata addresses where it is. So it is not started.
    folder = tempfile.mkdtemp(prefix="ray")  # short, as it holds sockets
    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.dict(os.environ, RAY_TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex()),
    ):
        cluster = Cluster()
        try:
            add_node(cluster, head_cpus)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            shutil.rmtree(folder, ignore_errors=True)
