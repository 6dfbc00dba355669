"""Asks a tracker's UI on this host for what an open broadcast page and a scraper would, once a second."""

import json
import time
import urllib.request

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def load(path: str) -> bytes:
    return opener.open(f"http://127.0.0.1:8080/{path}").read()


while True:
    for running in json.loads(load("broadcasts/json"))["running"]:
        load(f"broadcasts/{running['id']}")
    load("metrics")
    time.sleep(1)
