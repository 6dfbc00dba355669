"""Runs nginx on a socket whose connections the kernel paces. nginx's own limit starts anew with each request.

Usage: paced_nginx.py ADDRESS BYTES_PER_SECOND NGINX_ARGUMENT...
"""

import os
import socket
import sys

SO_MAX_PACING_RATE = 47

listener = socket.create_server((sys.argv[1], 80))
listener.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, int(sys.argv[2]))
listener.setblocking(False)
listener.set_inheritable(True)
os.execvpe("nginx", ["nginx", *sys.argv[3:]], os.environ | {"NGINX": f"{listener.fileno()};"})
