"""What surrounds the apps under test: the server, a fault proxy and the callbacks."""

import os

# Apps are started by fork and exec, which gRPC's fork handlers only slow down and log about.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ["GRPC_VERBOSITY"] = "error"
