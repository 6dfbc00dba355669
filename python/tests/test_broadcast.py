import signal

from conftest import wait_until


def test_arrays_are_mapped_from_one_copy_for_each_node(cluster):
    pickled = cluster.run(
        "n1",
        """
        grid = numpy.arange(1_000_000.0).reshape(1000, 1000)
        value = {"grid": grid, "turned": grid.T, "sparse": grid[::500, ::500], "empty": grid[:0], "name": "x"}
        print(pickle.dumps(strew.broadcast(value), protocol=5))
        """,
    )
    assert len(eval(pickled)) < 100
    reader = f"""
        handle = pickle.loads({pickled})
        value = handle.value
        assert value is handle.value and value["name"] == "x" and value["empty"].size == 0
        assert value["grid"][2, 1] == value["turned"][1, 2] == 2001 and value["sparse"][1, 1] == 500_500
        assert not value["grid"].flags.writeable and value["grid"].ctypes.data % 64 == 0
        for line in open("/proc/self/maps"):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= value["grid"].ctypes.data < end:
                print(line.split()[1], line.split()[-1])
    """
    readers = [cluster.spawn("n2", reader) for _ in range(4)]
    (mapping,) = {program.communicate()[0] for program in readers}
    assert mapping.startswith("r--s") and "/n2/cache/" in mapping
    assert cluster.log("n2").count("fetching value") == 1


def test_unpersist_and_destroy(cluster):
    handle, twin = cluster.run("n1", "print(strew.broadcast([1]), strew.broadcast([1]))").split()
    reader = cluster.spawn(
        "n2",
        f"""
        handle = strew.Broadcast("{handle}")
        for _ in range(2):
            print(handle.value)
            input()
        with pytest.raises(strew.DestroyedError, match="has been destroyed"):
            handle.value
        with pytest.raises(ValueError):
            strew.Broadcast("nonsense")
        assert strew.Broadcast("{twin}").value == [1]
        """,
    )
    for release in ["unpersist", "destroy"]:
        assert reader.stdout.readline() == "[1]\n"
        cluster.run("n1", f"strew.Broadcast('{handle}').{release}()")
        print(file=reader.stdin, flush=True)
    assert reader.wait() == 0
    assert cluster.log("n2").count("fetching value") == 3


def test_forked_and_spawned_tasks_without_a_daemon(cluster):
    cluster.run(
        None,
        """
        import multiprocessing, operator
        for method in ["fork", "spawn", "fork"]:
            handle = strew.broadcast(method)
            with multiprocessing.get_context(method).Pool(2) as pool:
                assert pool.map(operator.attrgetter("value"), [handle] * 4) == [method] * 4
        """,
    )
    # The pools kill their processes, and the next program clears what those have left.
    cluster.run(None, "strew.broadcast(1)")
    assert not list(cluster.folder.glob("strew-client-*"))


def test_a_waiting_call_frees_the_gil_and_stops_at_ctrl_c(cluster):
    stuck = cluster.run("n1", "print(strew.broadcast(1))")
    cluster.daemons["n1"].send_signal(signal.SIGSTOP)
    program = cluster.spawn(
        "n2",
        f"""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=lambda: print(strew.broadcast(input()).value)).start()
        with pytest.raises(KeyboardInterrupt):
            strew.Broadcast("{stuck}").value
        """,
    )
    wait_until(lambda: "fetching value" in cluster.log("n2"))
    print("meanwhile", file=program.stdin, flush=True)
    assert program.stdout.readline() == "meanwhile\n"
    program.send_signal(signal.SIGINT)
    assert program.wait() == 0


def test_a_handle_inside_pyspark_tasks(cluster):
    handle = cluster.run("n1", "print(strew.broadcast(numpy.arange(500_000) * 2))")
    total = cluster.run(
        "n2",
        f"""
        import sys, pyspark
        os.environ |= {{"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}}
        handle = strew.Broadcast("{handle}")
        with pyspark.SparkContext("local[2]", conf=pyspark.SparkConf().set("spark.ui.enabled", "false")) as spark:
            print(spark.parallelize(range(100), 8).map(lambda index: int(handle.value[index])).sum())
        """,
    )
    assert total == "9900"
    assert cluster.log("n2").count("fetching value") == 1


def test_arrays_take_no_descriptors_and_their_mappings_end_with_them(cluster):
    cluster.run(
        "n1",
        """
        import gc, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        handles = [strew.broadcast(numpy.full(100, number)) for number in range(60)]
        arrays = [handle.value for handle in handles]
        assert [array[0] for array in arrays] == list(range(60)) and not arrays[0].flags.writeable
        mapped = lambda: open("/proc/self/maps").read().count("/cache/")
        assert mapped() == 60
        handles[0].destroy()
        assert arrays[0].sum() == 0 and mapped() == 60
        del arrays[0]
        gc.collect()
        assert mapped() == 59
        """,
    )
