def test_send_and_get_with_progress(cluster):
    (cluster.folder / "model").mkdir()
    (cluster.folder / "model/weights").write_bytes(b"w" * 100_000)
    (cluster.folder / "model/train.log").write_text("noise")
    id = cluster.run(
        None,
        """
        seen = []
        sent = strew.send("model/", to="n1", exclude="*.log", progress=lambda *both: seen.append(both))
        assert (sent.version, sent.bytes, sent.targets, seen[-1]) == (1, 100_000, {"n1": None}, (100_000, 100_000))
        assert os.listdir(strew.get("model")) == ["weights"]
        print(sent.id)
        """,
    )
    for node in ["n1", "n2"]:
        path = cluster.run(node, f"assert strew.get('model') == strew.get('{id}'); print(strew.get('model'))")
        assert f"/{node}/" in path and (cluster.folder / path / "weights").read_bytes() == b"w" * 100_000


def test_errors_say_what_failed(cluster):
    (cluster.folder / "file").write_text("new")
    (cluster.folder / "n2/dest/file").write_text("not strew's")
    cluster.run(
        None,
        """
        with pytest.raises(strew.PartialError, match="n2: .* did not deliver it") as caught:
            strew.send("file", to="all")
        assert pickle.loads(pickle.dumps(caught.value)).sent.targets["n1"] is None
        with pytest.raises(strew.UsageError, match="absolute"):
            strew.send("file", "/etc/file", to="all")
        with pytest.raises(strew.StrewError, match="cannot read missing"):
            strew.send("missing", to="all")
        with pytest.raises(strew.StrewError, match="nothing has been sent"):
            strew.get("missing")
        with pytest.raises(ZeroDivisionError):
            strew.get("file", progress=lambda *_: 1 / 0)
        """,
    )
    cluster.run("nowhere", "pytest.raises(strew.UsageError, strew.get, 'file').match('STREW_TRACKER')")
    cluster.daemons["tracker"].kill()
    cluster.run("n1", "pytest.raises(TimeoutError, strew.get, 'other', timeout=0.2)")


def test_a_url_is_sent_listed_switched_watched_and_removed(cluster):
    (cluster.folder / "site").mkdir()
    (cluster.folder / "site/app").write_text("one")
    (cluster.folder / "two").write_text("two")
    cluster.run(
        None,
        """
        import contextlib, functools, http.server, threading
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="site")
        server = http.server.HTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        strew.send(f"http://127.0.0.1:{server.server_port}/app", to="all", message="first", chmod="a+x")
        assert os.access("n1/dest/app", os.X_OK)
        paths = strew.watch("app", timeout=120)
        assert next(paths).read_text() == "one"

        assert list(strew.send("two", "app", to="all", except_="n2").targets) == ["n1"]
        assert next(paths).read_text() == "two"
        assert strew.get("app", version=1).read_text() == "one"
        listed = [(version.number, version.message, version.current) for version in strew.ls("app")]
        assert listed == [(1, "first", ["n2"]), (2, None, ["n1"])]

        with pytest.raises(strew.PartialError, match="n2: it has had no other version") as caught:
            strew.switch("app", "previous", to="all")
        assert caught.value.targets["n1"] is None and open("n1/dest/app").read() == "one"
        assert strew.switch("app", 2, to="all", together=True) == ["n1", "n2"]
        assert strew.rm("app", to="all", except_=["n1"]) == ["n2"]
        assert os.path.exists("n1/dest/app") and not os.path.exists("n2/dest/app")
        with pytest.raises(strew.UsageError, match="no version"):
            strew.switch("app", "last", to="all")

        paths = strew.watch("late", timeout=0.1)
        with pytest.raises(TimeoutError):
            next(paths)
        strew.send("two", "late", to="all")

        def await_path():
            while True:
                with contextlib.suppress(TimeoutError):
                    return next(paths)

        assert await_path().read_text() == "two"
        if os.fork() == 0:
            os._exit(await_path().read_text() != "two")
        assert os.wait()[1] == 0
        """,
    )
