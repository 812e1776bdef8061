"""Run inside a new network namespace: open one port on its loopback, then become the command.

The listening socket is handed to the parent, which is how the proxy gets to answer on it.
"""

import os
import socket
import subprocess
import sys

if __name__ == "__main__":
    channel, port, *command = sys.argv[1:]
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the namespace has a way out"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    listener = socket.create_server(("127.0.0.1", int(port)))
    with socket.socket(fileno=int(channel)) as parent:
        socket.send_fds(parent, [b"."], [listener.fileno()])
    os.execvp(command[0], command)
