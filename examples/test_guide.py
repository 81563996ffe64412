import json
import os
import re
import subprocess
from pathlib import Path

from rig.processes import client_env

GUIDE = Path(__file__).parents[1] / "docs/clients.md"


def test_the_guides_calls_without_a_client_replay(server_port):
    script = re.search(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    env = {**os.environ, **client_env(server_port, "shop")}
    printed = subprocess.check_output(["bash", "-ec", script], env=env, text=True)
    begun, _, repeated = json.loads("[" + re.sub(r"}\s*{", "},{", printed) + "]")
    assert "acquired" in begun
    assert repeated["replay"]["response"]["body"] == "NDI="
