"""A bare Linux machine for a test that follows the manual as root, adding users and services.

It is a mount and process namespace with its own /etc, and empty /root, /home, /opt and /srv. So the
real machine is left as it was, and every process ends with the block. Other users there can read
this checkout and its Python, wherever those lie.
"""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.rigs.globus import at_a_terminal
from tests.rigs.globus.processes import PATIENCE, Program
from tests.rigs.other_python import CHECKOUT
from tests.rigs.processes import hide_modules
from tests.rigs.requirements import require

_EMPTY = ["/root", "/home", "/opt", "/srv", "/var/log", "/var/mail"]
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SCRIPTS = {
    "flox": "from flox.cli.main import main; main()",
    "globus-compute-endpoint": "from globus_compute_endpoint.cli import cli_run; cli_run()",
}


class Machine:
    """Its commands reach `service`, where a person who is asked to log in is `identity`."""

    def __init__(self, service, identity):
        self._service, self._identity = service, identity
        self._services = []
        self._variables = service.environment(unattended=False) | {"LANG": "C.UTF-8"}
        del self._variables["GLOBUS_COMPUTE_USER_DIR"]

    def __enter__(self):
        tools = all(shutil.which(name, path=_PATH) for name in ("unshare", "nsenter", "useradd"))
        works = tools and not os.geteuid() and not subprocess.run([*_UNSHARE, "true"]).returncode
        require(works, "root, and namespaces")
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="machine-")))
            stack.callback(subprocess.run, ["chattr", "-Rf", "-ai", self._folder / "empty"])
            self._first = Program(
                [*_UNSHARE, "bash", "-ec", self._boot_script()],
                environment={"PATH": _PATH},
                log=self._folder / "boot.log",
            )
            stack.callback(self._power_off)
            self._first.wait_until((self._folder / "up").exists)
            self._init = psutil.Process(self._first.pid).children()[0]
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def path(self, name):
        """Where the test finds the machine's file `name`."""
        return Path(f"/proc/{self._init.pid}/root{name}")

    def run(self, script, *, user="root", check=True):
        """Type `script` into a new shell of `user`."""
        done = at_a_terminal(self._service, self._identity, self._shell(script, user), env={})
        assert not (check and done.returncode), f"{script}\n{done.output}"
        return done

    def sudo(self, line, *, user, after=""):
        """Run a line that starts with `sudo`, which keeps none of the variables of `user`."""
        expanded = self.run(f'{after}\nsudo() {{ printf "%q " "$@"; }}\n{line}', user=user)
        return self.run(expanded.output)

    def install_flox(self, folder, *, owner="root"):
        """What `pip install . globus-compute-endpoint` gives in a new venv, but in an instant."""
        self.run(f"{sys.executable} -m venv --without-pip {folder}", user=owner)
        packages = next(self.path(folder).glob("lib/*/site-packages"))
        hide_modules(packages, "boto3", "kubernetes")
        (packages / "tests.pth").write_text("\n".join([str(CHECKOUT), *site.getsitepackages()]))
        for name, source in _SCRIPTS.items():
            self.path(f"{folder}/bin/{name}").write_text(f"#!{folder}/bin/python\n{source}\n")
            self.path(f"{folder}/bin/{name}").chmod(0o755)

    def start_service(self, name):
        """What `systemctl enable --now` does with a unit file, for there is no systemd here."""
        unit = self.path(f"/etc/systemd/system/{name}.service").read_text()
        settings = dict(re.findall(r"^(\w+)=(.*)", unit, re.MULTILINE))
        command = self._shell(f"cd /; exec setsid {settings['ExecStart']}", settings["User"])
        program = Program(command, environment={}, log=self._folder / f"{name}.log")
        self._services.append(program)
        return program

    def _shell(self, script, user):
        home = "/root" if user == "root" else f"/home/{user}"
        variables = self._variables | {"PATH": _PATH, "HOME": home, "USER": user, "LOGNAME": user}
        return [
            *(shutil.which("nsenter"), f"--target={self._init.pid}", "--mount", "--pid"),
            *(shutil.which("setpriv"), f"--reuid={user}", f"--regid={user}", "--init-groups"),
            *(shutil.which("env"), *(f"{name}={value}" for name, value in variables.items())),
            *("bash", "-ec", f"cd; {script}"),
        ]

    def _boot_script(self):
        needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)})
        closed = {p for path in needed for p in path.parents if not p.stat().st_mode & 0o001}
        empty = sorted({*filter(Path.exists, map(Path, _EMPTY)), *closed})
        hidden = [path for path in needed if any(map(path.is_relative_to, empty))]
        lines = [
            ["mkdir", "-p", "empty", "changes", "work"],
            ["mount", "-t", "overlay", "overlay", "/etc", "-o"],
        ]
        lines[-1].append(
            f"lowerdir=/etc,upperdir={self._folder}/changes,workdir={self._folder}/work"
        )

        def bind(source, target):
            lines.extend([["mkdir", "-p", source, target], ["mount", "--bind", source, target]])

        for number, path in enumerate(hidden):
            bind(path, f"kept/{number}")
        for number, path in enumerate(empty):
            bind(f"empty/{number}", path)
        for number, path in enumerate(hidden):
            bind(f"kept/{number}", path)
        lines += [["mkdir", "-p", "/etc/systemd/system"], ["touch", "up"]]
        commands = "\n".join(shlex.join(map(str, line)) for line in lines)
        return f"umask 022\n{commands}\nsleep infinity & wait"

    def _power_off(self):
        """The kernel ends all of a namespace's processes with its first."""
        for first in psutil.Process(self._first.pid).children():
            first.kill()
            first.wait(PATIENCE)
        for program in (self._first, *self._services):
            program.stop()
