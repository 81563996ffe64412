"""Builds the Dockerfile's last stage, and runs its files in a chroot, with no container engine."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from processes import ROOT, background, run

# What the real base image offers a program.
BASE_LIBRARIES = ["libc.so.6", "libm.so.6", "libgcc_s.so.1"]


class Image:
    def __init__(self, folder):
        self.folder = folder
        self.buildah = ["buildah", "--storage-driver=vfs"]
        self.buildah += [f"--root={folder}/storage", f"--runroot={folder}/run"]
        base = re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[-1]
        self._make_stand_in(base)
        (folder / "out/empty").mkdir(parents=True)
        (folder / "out/amd64").mkdir()
        shutil.copy(os.environ["ONCEWARD_BIN"], folder / "out/amd64/onceward")
        build = ["build", "--pull-never", "--isolation=chroot", "--platform=linux/amd64"]
        run(*self.buildah, *build, f"--build-context=build={folder}", "--tag=onceward", ROOT)
        inspected = json.loads(run(*self.buildah, "inspect", "--type=image", "onceward"))
        self.config = inspected["OCIv1"]["config"]
        self.files = self._mount("onceward")[1]

    def _mount(self, image):
        container = run(*self.buildah, "from", "--pull-never", image).strip()
        return container, Path(run(*self.buildah, "mount", container).strip())

    def _make_stand_in(self, name):
        container, files = self._mount("scratch")
        libraries = [f"/lib/x86_64-linux-gnu/{library}" for library in BASE_LIBRARIES]
        run("cp", "--parents", "--dereference", *libraries, "/lib64/ld-linux-x86-64.so.2", files)
        run(*self.buildah, "commit", "--quiet", container, name)

    def context(self):
        """The files that .dockerignore lets the compile stage see."""
        (self.folder / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
        build = ["build", "--isolation=chroot", f"--file={self.folder}/Dockerfile"]
        run(*self.buildah, *build, "--tag=context", ROOT)
        return self._mount("context")[1]

    def new_root(self, hosts=(), read_only=False):
        """A container's own files, in which `hosts` are the only names, all on loopback."""
        root = Path(tempfile.mkdtemp(dir=self.folder)) / "root"
        run("cp", "--archive", "--link", self.files, root)
        root.chmod(0o755)
        (root / "etc").mkdir(exist_ok=True)
        (root / "etc/nsswitch.conf").write_text("hosts: files\n")
        (root / "etc/hosts").write_text("".join(f"127.0.0.1 {host}\n" for host in hosts))
        if read_only:
            run("chown", "--recursive", "0:0", root)
        return root

    @contextmanager
    def start(self, root, args=None, env=None, user=None, groups=()):
        """Runs the entry point. Whatever would listen on every address gets a loopback port."""
        env = dict(pair.split("=", 1) for pair in self.config["Env"]) | (env or {})
        command = [*self.config["Entrypoint"], *(args or self.config["Cmd"])]
        uid, gid = user or map(int, self.config["User"].split(":"))

        def confine():
            os.chroot(root)
            os.chdir(self.config["WorkingDir"])
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)

        def on_loopback(text):
            return re.sub(r"0\.0\.0\.0:\d+$", "127.0.0.1:0", text)

        with background(
            *map(on_loopback, command),
            env={name: on_loopback(value) for name, value in env.items()},
            preexec_fn=confine,
            stdout=subprocess.PIPE,
        ) as process:
            process.settings = env | {
                "ONCEWARD_" + flag.upper().replace("-", "_"): value
                for flag, value in re.findall(r"--([a-z-]+)=(\S+)", " ".join(command))
            }
            yield process


def served_ports(process):
    """Maps the ports that a server was told to use to those that it really has."""
    actual = re.findall(r"127\.0\.0\.1:(\d+)", process.stdout.readline())
    assert actual, "the server did not start"
    asked = [process.settings[name] for name in ("ONCEWARD_LISTEN", "ONCEWARD_METRICS_LISTEN")]
    return {int(a.removeprefix("0.0.0.0:")): int(b) for a, b in zip(asked, actual, strict=True)}
