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
