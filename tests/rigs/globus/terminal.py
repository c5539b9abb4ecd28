"""A person at a terminal, who logs in to the stand-in whenever a command asks for it."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
from contextlib import suppress
from dataclasses import dataclass

from tests.rigs.globus.processes import PATIENCE

_PROMPT = "Enter the resulting Authorization Code here: "


@dataclass
class Transcript:
    returncode: int
    output: str
    logins: int


def at_a_terminal(service, identity, command, **options):
    """Run `command` to its end. The person is `identity`."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(command, start_new_session=True, **streams, **options)
    os.close(theirs)
    output, logins = "", 0
    try:
        with suppress(OSError):  # That is how a terminal ends.
            while select.select([ours], [], [], PATIENCE)[0]:
                output += os.read(ours, 2**16).decode(errors="replace")
                if output.count(_PROMPT) > logins:
                    url = re.findall(r"http\S+/authorize\S+", output)[-1]
                    os.write(ours, f"{service.logins.authorize(url, identity)}\n".encode())
                    logins += 1
            raise AssertionError(f"{command} hangs after this output:\n{output}")
        return Transcript(process.wait(PATIENCE), output.replace("\r\n", "\n"), logins)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
