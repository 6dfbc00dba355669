//! URLs on real servers. Each test is skipped where its server is missing.

use std::{env, fs, net::TcpStream, process::Command};

use serde_json::json;

use crate::cluster::{Cluster, Process, free_ports, program, skip, snapshot, wait_until};

/// Serves from the cluster's folder with these directives, and returns its port. `None` means that the test is skipped.
pub fn start_nginx(cluster: &Cluster, directives: &str) -> Option<(Process, u16)> {
    let Some(nginx) = program("nginx") else {
        skip("nginx");
        return None;
    };
    let [port] = free_ports();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
        http {{ {temporary} log_format sent '$body_bytes_sent'; access_log access.log sent; gzip on; gzip_types *;
        server {{ listen 127.0.0.1:{port}; {directives} }} }}"
    );
    fs::write(cluster.path("nginx.conf"), config).unwrap();
    let flags = ["-c", "nginx.conf", "-e", "stderr"];
    let process = cluster.start(Command::new(nginx).arg("-p").arg(cluster.path("")).args(flags));
    wait_until("nginx listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    Some((process, port))
}

#[test]
fn nginx_serves_one_copy_for_all_nodes() {
    let cluster = Cluster::new(3);
    let directives = "root www; location /latest { return 302 /a%20b.bin; }";
    let Some((_nginx, port)) = start_nginx(&cluster, directives) else { return };
    let bytes = cluster.file("www/a b.bin", 60 << 20);

    let report = cluster.json(&format!("send http://127.0.0.1:{port}/a%20b.bin --to all"));
    assert_eq!(report["id"], blake3::hash(&bytes).to_string());
    assert!(["n1", "n2", "n3"].iter().all(|node| cluster.holds(node, "a b.bin", &bytes)));
    let log = fs::read_to_string(cluster.path("access.log")).unwrap();
    let sizes = Vec::from_iter(log.lines().map(|line| line.parse::<usize>().unwrap()));
    let served_bytes: usize = sizes.iter().sum();
    // What the first reply has in the sockets' buffers is lost when ranges take over.
    assert!(sizes.len() > 4 && served_bytes < bytes.len() * 3 / 2, "{sizes:?}");
    assert_eq!(
        cluster.json(&format!("send http://127.0.0.1:{port}/latest --to all"))["origin_sent_bytes"],
        0
    );
    cluster.run(&format!("send http://127.0.0.1:{port}/other --to all")).fails(1, "404 Not Found");
}

#[test]
fn s3_gives_an_object_or_a_prefix_of_several_pages() {
    let (Some(weed), Some(curl)) = (program("weed"), program("curl")) else {
        return skip("SeaweedFS (weed) and curl");
    };
    let (cluster, ports) = (Cluster::new(2), free_ports::<8>());
    let identity = json!({"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]});
    fs::write(cluster.path("s3.json"), json!({ "identities": [identity] }).to_string()).unwrap();
    let line = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64 \
                -volume.max=100 -s3 -s3.config=s3.json -s3.port.iceberg=0";
    let names = ["s3", "master", "volume", "filer"]
        .into_iter()
        .flat_map(|part| ["port", "port.grpc"].map(|kind| format!("-{part}.{kind}")));
    let flags = names.zip(ports).map(|(name, port)| format!("{name}={port}"));
    let _weed = cluster
        .start(Command::new(weed).args(line.split_whitespace()).args(flags).current_dir(cluster.path("")));
    let endpoint = format!("http://127.0.0.1:{}", ports[0]);
    let put = |flags: &[&str], key: &str| {
        let mut command = Command::new(&curl);
        command.args([
            "-sf",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            "key:secret",
            "-o",
            "/dev/null",
        ]);
        command
            .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
            .args(flags)
            .arg(format!("{endpoint}/bucket{key}"));
        command.current_dir(cluster.path("")).status().unwrap().success()
    };
    let large = cluster.file("src/large", (17 << 20) + 1);
    (1..=1100).for_each(|number| drop(cluster.file(&format!("src/small/{number}"), number % 7)));
    cluster.file("src/a b+c", 10);
    wait_until("the bucket exists", || put(&["-X", "PUT"], ""));
    wait_until("it takes objects", || put(&["-T", "src/large"], "/data/large"));
    assert!(
        put(&["-T", "src/small/[1-1100]"], "/data/small/") && put(&["-T", "src/a b+c"], "/data/a%20b%2Bc")
    );
    assert!(put(&["-T", "src/a b+c"], "/data-beside"));

    let send =
        |secret, source| cluster.run_with_s3(&endpoint, secret, &format!("send s3://{source} --to all"));
    send("secret", "bucket/data/large").ok();
    assert!(cluster.holds("n1", "large", &large) && cluster.holds("n2", "large", &large));
    let contents = |path| {
        snapshot(&cluster.path(path)).into_iter().map(|(path, (_, bytes))| (path, bytes)).collect::<Vec<_>>()
    };
    for source in ["bucket/data/", "bucket/data"] {
        send("secret", source).ok();
        assert_eq!(contents("n2/out/data"), contents("src"));
    }
    send("secret", "bucket/dat").fails(1, "no such object");
    assert!(
        !send("wrong-secret", "bucket/data/large")
            .fails(1, "AWS_SECRET_ACCESS_KEY")
            .stderr
            .contains("wrong-secret")
    );
}

#[test]
fn a_real_model_comes_from_the_hub() {
    if env::var_os("STREW_TEST_HUB").is_none() {
        return skip("STREW_TEST_HUB=1, which allows a download from huggingface.co");
    }
    let cluster = Cluster::new(2);
    let others =
        ["onnx", "openvino", "*.bin", "*.h5", "*.ot"].map(|pattern| format!(" --exclude {pattern}")).concat();
    let mut command =
        cluster.command(&format!("send hf://sentence-transformers/all-MiniLM-L6-v2 --to all {others}"));
    command.envs(
        env::vars().filter(|(name, _)| name.starts_with("SSL_") || name.to_lowercase().ends_with("_proxy")),
    );
    cluster.start(&mut command).wait().ok();
    let weights = cluster.read("n2/out/all-MiniLM-L6-v2/model.safetensors").unwrap();
    let (len, rest) = weights.split_first_chunk().unwrap();
    let (header, tensors) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let header: serde_json::Value = serde_json::from_slice(header).unwrap();
    let ends = header.as_object().unwrap().values().filter_map(|tensor| tensor["data_offsets"][1].as_u64());
    assert_eq!(ends.max(), Some(tensors.len() as u64));
    assert!(cluster.read("n1/out/all-MiniLM-L6-v2/1_Pooling/config.json").is_some());
}
