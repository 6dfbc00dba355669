//! Stock clients with their default time-outs. Each test is skipped where its programs are missing.

use std::{env, fs, net::TcpStream, path::Path, process::Command};

use serde_json::{Value, json};

use super::{
    MIB, Mirrored,
    upstream::{LOGIN, MANIFEST_TYPE, TOKEN, sha256},
};
use crate::cluster::{Cluster, Ended, Process, free_ports, noise, program, skip, wait_until};

/// The variable that names a Python with huggingface_hub and transformers.
const PYTHON: &str = "STREW_TEST_PYTHON";
const USER: &str = "user:hunter2-pass";
const HTPASSWD: &str = "user:$2y$04$ey/2y3Q9SoA1ElVu25SLyOegUmVNNSLSzCojkJxJaX6fzIVkRvPUW";

impl Mirrored {
    /// It gets none of this machine's variables, which may lengthen time-outs or turn Xet off.
    fn run_client(&self, program: impl AsRef<Path>, line: &str) -> Ended {
        let mut command = Command::new(program.as_ref());
        command.args(line.split_whitespace()).current_dir(self.cluster.path("")).env_clear();
        self.cluster.start(command.env("HOME", self.cluster.path("")).env("PATH", "/usr/bin:/bin")).wait()
    }

    fn run_hub_client(&self, python: &str, node: &str, line: &str) -> Ended {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/mirror/hub_client.py");
        self.run_client(
            "env",
            &format!(
                "HF_ENDPOINT=http://{}/hf HF_HOME=hf-{node} {python} {script} {line}",
                self.mirrors[node]
            ),
        )
    }
}

fn python() -> Option<String> {
    let python = env::var(PYTHON).ok();
    if python.is_none() {
        skip(&format!("{PYTHON}, a Python with huggingface_hub and transformers"));
    }
    python
}

#[test]
fn huggingface_hub_gets_snapshots_datasets_gated_files_and_the_hubs_errors() {
    let Some(python) = python() else { return };
    let mirrored = Mirrored::new(2, 3 * MIB);
    for (name, size) in [("a/b c.txt", 40_000), ("empty", 0), ("more.bin", 300_000)] {
        mirrored.upstream.add(name, &noise(name, size));
    }
    let files = mirrored.upstream.state().files.clone();
    let expected = String::from_iter(files.iter().map(|(path, bytes)| format!("{path} {}\n", sha256(bytes))));
    assert_eq!(mirrored.run_hub_client(&python, "n1", &format!("mock {TOKEN}")).ok().stdout, expected);
    assert!(
        mirrored.upstream.state().requests.iter().all(|seen| seen.headers["user-agent"].starts_with("strew"))
    );
    mirrored.upstream.state().is_down = true;
    assert_eq!(mirrored.run_hub_client(&python, "n2", &format!("mock {TOKEN}")).ok().stdout, expected);
}

#[test]
fn transformers_loads_a_real_model_on_two_nodes_with_one_download() {
    if env::var_os("STREW_TEST_HUB").is_none() {
        return skip("STREW_TEST_HUB=1, which allows a download from huggingface.co");
    }
    let Some(python) = python() else { return };
    let mut mirrored = Mirrored::without_daemons(0);
    let passed =
        env::vars().filter(|(name, _)| name.starts_with("SSL_") || name.to_lowercase().ends_with("_proxy"));
    mirrored.cluster.wrapper =
        ["env".into()].into_iter().chain(passed.map(|(name, value)| format!("{name}={value}"))).collect();
    mirrored.cluster.start_tracker("--mirror-hf");
    for node in ["n1", "n2"] {
        mirrored.start_peer(node, "");
        mirrored.run_hub_client(&python, node, "real sentence-transformers/all-MiniLM-L6-v2").ok();
    }
    let is_weights = |object: &&Value| object["name"].as_str().unwrap().ends_with("/model.safetensors");
    let list = mirrored.cluster.json("ls --mirror");
    let weights = list["objects"].as_array().unwrap().iter().find(is_weights).unwrap();
    assert_eq!(weights["upstream_bytes"], weights["bytes"]);
}

#[test]
fn skopeo_pulls_a_private_image_from_a_registry_that_wants_tokens_and_redirects() {
    let Some(skopeo) = program("skopeo") else { return skip("skopeo") };
    let mirrored = Mirrored::new(1, MIB);
    let copy = format!(
        "copy --insecure-policy --src-tls-verify=false docker://{}/mock/private:latest dir:got",
        mirrored.mirrors["n1"]
    );
    mirrored.run_client(&skopeo, &copy).fails(1, "unauthorized");
    mirrored.run_client(&skopeo, &format!("{copy} --src-creds {USER}")).ok();
    assert!(
        mirrored.cluster.read(&format!("got/{}", &sha256(&mirrored.weights)[7..])).unwrap()
            == mirrored.weights
    );
}

/// Writes an OCI layout whose tag `1` is an index of two platforms. Returns the digest of that, and the layers.
fn write_image(cluster: &Cluster) -> (String, Vec<Vec<u8>>) {
    fs::create_dir_all(cluster.path("image/blobs/sha256")).unwrap();
    let put = |kind: &str, bytes: &[u8]| {
        fs::write(cluster.path("image/blobs").join(sha256(bytes).replace(':', "/")), bytes).unwrap();
        json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": sha256(bytes), "size": bytes.len() })
    };
    let mut layers = Vec::new();
    let manifests = ["amd64", "arm64"].map(|architecture| {
        cluster.file(architecture, 3 * MIB);
        let tar = |flags: &str| Command::new("tar").args([flags, architecture]).current_dir(cluster.path("")).output().unwrap().stdout;
        let layer = tar("-cz");
        let config = json!({ "architecture": architecture, "os": "linux", "rootfs": { "type": "layers", "diff_ids": [sha256(&tar("-c"))] } });
        let config = put("config.v1+json", config.to_string().as_bytes());
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [put("layer.v1.tar+gzip", &layer)] });
        layers.push(layer);
        let mut listed = put("manifest.v1+json", manifest.to_string().as_bytes());
        listed["platform"] = json!({ "architecture": architecture, "os": "linux" });
        listed
    });
    let index = json!({ "schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": manifests });
    let mut tagged = put("index.v1+json", index.to_string().as_bytes());
    tagged["annotations"] = json!({ "org.opencontainers.image.ref.name": "1" });
    fs::write(
        cluster.path("image/index.json"),
        json!({ "schemaVersion": 2, "manifests": [tagged] }).to_string(),
    )
    .unwrap();
    fs::write(cluster.path("image/oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
    (tagged["digest"].as_str().unwrap().into(), layers)
}

/// Returns it with its address. It wants a password.
fn start_registry(cluster: &Cluster, registry: &Path) -> (Process, String) {
    let [port] = free_ports();
    let address = format!("127.0.0.1:{port}");
    let config = json!({
        "version": "0.1",
        "storage": { "filesystem": { "rootdirectory": cluster.path("registry") } },
        "http": { "addr": address },
        "auth": { "htpasswd": { "realm": "test", "path": cluster.path("htpasswd") } },
    });
    fs::write(cluster.path("htpasswd"), HTPASSWD).unwrap();
    fs::write(cluster.path("registry.yml"), config.to_string()).unwrap();
    let server = cluster.start(Command::new(registry).arg("serve").arg(cluster.path("registry.yml")));
    wait_until("the registry listens", || TcpStream::connect(&address).is_ok());
    (server, address)
}

fn snippet(name: &str, mirror: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../packaging/mirror").join(name);
    fs::read_to_string(path).unwrap().replace("127.0.0.1:7442", mirror)
}

#[test]
fn containerd_and_skopeo_pull_from_docker_registry_with_the_packaged_settings() {
    let programs = ["docker-registry", "skopeo", "containerd", "ctr"].map(program);
    let ([Some(registry), Some(skopeo), Some(containerd), Some(ctr)], true) =
        (programs, rustix::process::getuid().is_root())
    else {
        return skip("root, docker-registry, skopeo and containerd");
    };
    let mut mirrored = Mirrored::without_daemons(0);
    let (digest, layers) = write_image(&mirrored.cluster);
    let (_registry, address) = start_registry(&mirrored.cluster, &registry);
    let copy = "copy --all --insecure-policy --preserve-digests";
    mirrored
        .run_client(
            &skopeo,
            &format!(
                "{copy} --dest-tls-verify=false --dest-creds {USER} oci:image:1 docker://{address}/team/app:1"
            ),
        )
        .ok();

    // Nothing listens at either name, so a client that went round the mirror would fail.
    let [shared, locked] = free_ports().map(|port| format!("localhost:{port}"));
    fs::write(
        mirrored.cluster.path("auth.json"),
        json!({ "auths": { &shared: { "auth": LOGIN } } }).to_string(),
    )
    .unwrap();
    let registries = format!("--mirror-registry {shared}=http://{address},{locked}=http://{address}");
    mirrored.cluster.start_tracker(&format!("{registries} --mirror-auth auth.json"));
    ["n1", "n2"].iter().for_each(|node| mirrored.start_peer(node, ""));

    let folder = tempfile::tempdir().unwrap();
    let top = folder.path().display();
    let config =
        "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.internal.v1.opt']";
    fs::write(folder.path().join("config"), config).unwrap();
    let line = format!(
        "-nm {} --config {top}/config --root {top}/root --state {top}/state --address {top}/socket",
        containerd.display()
    );
    let daemon = mirrored.cluster.start(Command::new("unshare").args(line.split(' ')));
    daemon.await_log("containerd successfully booted");
    fs::create_dir_all(folder.path().join("hosts/_default")).unwrap();
    fs::write(
        folder.path().join("hosts/_default/hosts.toml"),
        snippet("hosts.toml", &mirrored.mirrors["n1"]),
    )
    .unwrap();
    let pull = |line: &str| {
        mirrored.run_client(
            &ctr,
            &format!(
                "--address {top}/socket images pull --snapshotter native --hosts-dir {top}/hosts {line}"
            ),
        )
    };
    assert_ne!(pull(&format!("{locked}/team/app:1")).code, Some(0));
    assert!(pull(&format!("--user {USER} {locked}/team/app:1")).ok().stdout.contains(&digest));
    pull(&format!("--all-platforms {shared}/team/app@{digest}")).ok();
    for layer in &layers {
        let stored = folder
            .path()
            .join("root/io.containerd.content.v1.content/blobs")
            .join(sha256(layer).replace(':', "/"));
        assert!(fs::read(stored).unwrap() == *layer);
    }

    // A port cannot stand in a path, so skopeo takes the snippet's own name for the registry.
    mirrored.cluster.stop("tracker");
    fs::write(
        mirrored.cluster.path("auth.json"),
        json!({ "auths": { "ghcr.io": { "auth": LOGIN } } }).to_string(),
    )
    .unwrap();
    mirrored
        .cluster
        .start_tracker(&format!("--mirror-registry ghcr.io=http://{address} --mirror-auth auth.json"));
    mirrored.cluster.await_peers(2);
    let settings = snippet("registries.conf", &mirrored.mirrors["n2"])
        .replace("location = \"ghcr.io\"", &format!("location = \"{shared}\""));
    fs::write(mirrored.cluster.path("registries.conf"), settings).unwrap();
    mirrored
        .run_client(
            &skopeo,
            &format!("--registries-conf registries.conf {copy} docker://ghcr.io/team/app:1 dir:got"),
        )
        .ok();
    assert_eq!(sha256(&mirrored.cluster.read("got/manifest.json").unwrap()), digest);
    assert!(
        layers
            .iter()
            .all(|layer| mirrored.cluster.read(&format!("got/{}", &sha256(layer)[7..])).as_ref()
                == Some(layer))
    );
    assert_eq!(mirrored.cluster.json("ls --mirror")["upstream_bytes"], 0);

    let direct = format!("docker://{}/ghcr.io/team/app", mirrored.mirrors["n2"]);
    assert_eq!(
        mirrored.run_client(&skopeo, &format!("list-tags --tls-verify=false {direct}")).ok().json()["Tags"],
        json!(["1"])
    );
    mirrored
        .run_client(&skopeo, &format!("{copy} --dest-tls-verify=false oci:image:1 {direct}:2"))
        .fails(1, "only serves downloads");
}
