import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def test_the_wheel_installs_elsewhere_and_runs_the_readmes_example(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run("uv", "build", "-q", "--python", sys.executable, "--out-dir", "dist", PACKAGE)
    run("uv", "venv", "-q", "--python", sys.executable, "env")
    # The oldest dependencies that the package allows. The other tests have the newest.
    wheel = next(tmp_path.glob("dist/*.whl"))
    oldest = re.findall(r'"([\w-]+)>=([\d.]+)"', (PACKAGE / "pyproject.toml").read_text())
    pins = [f"{name}=={version}.*" for name, version in oldest if name != "hatchling"]
    run("uv", "pip", "install", "-q", "--python", "env", wheel, *pins)

    example = re.search(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)[1]
    assert run(tmp_path / "env/bin/python", "-I", "-c", example).split() == [b"1", b"1"]
    assert list(tmp_path.glob("env/lib/*/site-packages/onceward/py.typed"))
