"""Makes one call of the released Python package, and prints the result. library.rs takes the same arguments."""

import sys

import strew

match sys.argv[1:]:
    case ["send", source, dest]:
        print(strew.send(source, dest, to="all").version)
    case ["read", dest, name]:
        print((strew.get(dest) / name).read_text())
    case ["publish", text]:
        print(strew.broadcast(text), flush=True)
        # Without a daemon, this process serves the value until its input ends.
        sys.stdin.read()
    case ["value", handle]:
        try:
            print(strew.Broadcast(handle).value)
        except strew.DestroyedError:
            print("destroyed")
    case ["unpersist", handle]:
        strew.Broadcast(handle).unpersist()
    case ["destroy", handle]:
        strew.Broadcast(handle).destroy()
    case unknown:
        sys.exit(f"unknown call: {unknown}")
