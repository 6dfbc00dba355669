//! Keys and roles, and clients that break the rules.

use std::{fs, net::SocketAddr, os::unix::fs::PermissionsExt, sync::Arc, time::Duration};

use rustix::process::Signal;
use strew_protocol::{
    control::{Found, Join, Order, Report, Wanted},
    frame,
    keys::Role,
    link::{BlockHeader, Dialler, LeecherFrame, Open, Run, SourceFrame, ToLeecher, ToSource},
    spec::Spec,
};
use strew_transport::{
    endpoint::{Endpoint, Listen, Service},
    frames::FrameReader,
    keys::{Authority, Key},
    quic::Connecting,
    session::{Session, SessionError},
};
use tokio::{io::AsyncReadExt, runtime::Runtime};

use crate::{
    cluster::{BLOCK, Cluster, wait_until},
    samples,
};

const LOOPBACK: Listen = Listen { host: Some(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST)), port: 0 };

fn key(cluster: &Cluster, role: &str) -> Key {
    Key::read(&cluster.path(format!("keys/{role}.pem"))).unwrap()
}

async fn connect(cluster: &Cluster, key: &Key) -> Result<Session, SessionError> {
    Session::connect(&Endpoint::client(key).unwrap(), &cluster.address.parse().unwrap(), None).await
}

fn peer_address(cluster: &Cluster) -> SocketAddr {
    cluster.json("peers")[0]["address"].as_str().unwrap().parse().unwrap()
}

#[test]
fn each_message_is_taken_from_its_roles_alone() {
    let cluster = Cluster::new(1);
    cluster.run("key issue keys/publisher.pem --role publisher --dest a --ca keys/ca.key").ok();
    let count = samples::reports(Default::default()).len();
    // postcard tells a variant that does not exist from one that is cut short.
    assert_eq!(
        frame::decode::<Report>(&[count as u8]),
        frame::decode::<Report>(&[127]),
        "a sample is missing"
    );
    Runtime::new().unwrap().block_on(async {
        for (index, role) in
            (0..count).flat_map(|index| ["peer", "publisher", "admin", "tracker"].map(|role| (index, role)))
        {
            let mut session = connect(&cluster, &key(&cluster, role)).await.unwrap();
            let (report, roles) =
                samples::reports(strew_transport::prove(&samples::signer(), &session.connection))
                    .remove(index);
            assert_eq!(frame::encode(&report)[0], index as u8);
            session.send(&report);
            session.send(&Report::Status);
            let first = session.next().await.unwrap();
            let is_refused = matches!(&first, Order::Refused(why) if why.contains("role may not"));
            assert_eq!(is_refused, !roles.contains(role), "{role}: {report:?}: {first:?}");
            session.connection.close(0, b"");
        }
    });
}

#[test]
fn no_message_is_taken_without_a_valid_key() {
    let cluster = Cluster::new(1);
    let (tracker, peer) = (cluster.address.parse().unwrap(), peer_address(&cluster));
    let own = fs::read_to_string(cluster.path("keys/ca.key")).unwrap();
    let (ours, theirs) =
        (Authority::load(&cluster.path("keys/ca.key")).unwrap(), Authority::generate().unwrap());
    // It trusts our daemons, so that the refusal is theirs.
    let foreign = theirs.issue(Role::Admin, Duration::from_secs(999)).unwrap();
    let marker = "-----BEGIN CERTIFICATE";
    let foreign = [&foreign[..foreign.rfind(marker).unwrap()], &own[own.find(marker).unwrap()..]].concat();
    let expired = ours.issue(Role::Admin, Duration::ZERO).unwrap();

    Runtime::new().unwrap().block_on(async {
        let is_answered = async |connecting: Connecting, first: Vec<u8>| {
            let (mut writer, mut reader) = connecting.await.ok()?.open_bi().await.ok()?;
            writer.write_all(&first).await.ok()?;
            reader.read_u8().await.ok()
        };
        let mut all = frame::greeting();
        samples::reports(Default::default()).iter().for_each(|(report, _)| frame::put(&mut all, report));
        let valid = Endpoint::client(&key(&cluster, "peer")).unwrap();
        assert!(
            is_answered(valid.dial(tracker, Service::Tracker).unwrap(), frame::greeting()).await.is_some()
        );

        let services = [(tracker, Service::Tracker, Role::Tracker), (peer, Service::Peer, Role::Peer)];
        for (address, service, role) in services {
            for text in [&foreign, &expired] {
                let endpoint = Endpoint::client(&Key::parse(text.as_bytes()).unwrap()).unwrap();
                assert!(is_answered(endpoint.dial(address, service).unwrap(), all.clone()).await.is_none());
            }
            let mut roots = rustls::RootCertStore::empty();
            roots.add(rustls::pki_types::pem::PemObject::from_pem_slice(own.as_bytes()).unwrap()).unwrap();
            let provider = rustls::crypto::aws_lc_rs::default_provider().into();
            let mut tls = rustls::ClientConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(roots)
                .with_no_client_auth();
            tls.alpn_protocols = vec![format!("strew-{role}").into()];
            let tls = quinn::crypto::rustls::QuicClientConfig::try_from(tls).unwrap();
            let keyless = quinn::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
            let connecting =
                keyless.connect_with(quinn::ClientConfig::new(Arc::new(tls)), address, role.server_name());
            let answer = async {
                let (mut writer, mut reader) = connecting.unwrap().await.ok()?.open_bi().await.ok()?;
                writer.write_all(&all).await.ok()?;
                reader.read_u8().await.ok()
            };
            assert!(answer.await.is_none());
        }
    });
    for daemon in ["tracker", "n1"].map(|name| cluster.daemon(name)) {
        wait_until("each was refused", || daemon.log().matches("refused 127.0.0.1").count() >= 3);
    }
}

#[test]
fn a_peers_key_poses_as_no_tracker_and_no_other_node() {
    let cluster = Cluster::new(1);
    cluster.run("key issue keys/n7.pem --role peer --name n7 --ca keys/ca.key").ok();
    cluster
        .run(&Cluster::peer_line("n8").replace("peer.pem", "n7.pem"))
        .fails(1, "this key is for the node n7");
    Runtime::new().unwrap().block_on(async {
        let poser = Endpoint::server(&key(&cluster, "peer"), LOOPBACK, Service::Tracker, b"").unwrap();
        let command = cluster.spawn(&format!("peers --tracker {}", poser.address()));
        assert!(poser.handshake(poser.accept().await.unwrap()).await.is_none());
        command.wait().fails(1, "do not trust each other");

        let first = connect(&cluster, &key(&cluster, "peer")).await.unwrap();
        let mut second = connect(&cluster, &key(&cluster, "peer")).await.unwrap();
        second.send(&Report::Join(
            samples::join(strew_transport::prove(&samples::signer(), &first.connection)).into(),
        ));
        assert_eq!(
            second.next().await.unwrap(),
            Order::Refused("it claims a key that it does not hold".into())
        );
        assert!(second.next().await.is_err());
    });
}

#[test]
fn revocation_and_expiry_close_connections_and_a_new_key_file_is_taken_up() {
    let mut cluster = Cluster::new(0);
    let issue = |cluster: &Cluster, name: &str, lifetime: &str| {
        cluster.json(&format!("key issue {name}.pem --role peer --lifetime {lifetime} --ca keys/ca.key"))
    };
    for (name, lifetime) in [("stolen", "29d"), ("brief", "8s")] {
        issue(&cluster, name, lifetime);
        cluster.start_node(name, &Cluster::peer_line(name).replace("keys/peer", name));
        cluster.daemon(name).await_log("joined the tracker");
        cluster.daemon(name).await_log("expires on");
    }
    assert_eq!(fs::metadata(cluster.path("stolen.pem")).unwrap().permissions().mode() & 0o777, 0o600);
    cluster.run("key revoke stolen.pem --key keys/peer.pem").fails(1, "role may not");
    cluster.run("key revoke stolen.pem").ok();
    cluster.daemon("stolen").await_log("has been revoked");
    cluster.daemon("brief").await_log("expired on");
    let mut logs = cluster.daemon("tracker").log();
    cluster.kill("tracker");
    cluster.start_tracker("");
    cluster.run("peers --key stolen.pem").fails(1, "has been revoked");

    for name in ["stolen", "brief"] {
        issue(&cluster, "new", "1y");
        fs::rename(cluster.path("new.pem"), cluster.path(format!("{name}.pem"))).unwrap();
    }
    cluster.await_peers(2);
    logs += &cluster.daemon("stolen").log();
    let text = fs::read_to_string(cluster.path("stolen.pem")).unwrap();
    assert!(text.lines().filter(|line| line.len() > 20).all(|line| !logs.contains(line)));
}

#[test]
fn clients_that_flood_or_trickle_starve_nobody() {
    let cluster = Cluster::new(2);
    let (runtime, peer) = (Runtime::new().unwrap(), peer_address(&cluster));
    let _open = runtime.block_on(async {
        let (endpoint, mut open) = (Endpoint::client(&key(&cluster, "peer")).unwrap(), Vec::new());
        for (address, service) in
            [(cluster.address.parse().unwrap(), Service::Tracker), (peer, Service::Peer)]
        {
            for number in 0..100 {
                let connection = endpoint.dial(address, service).unwrap().await.unwrap();
                let (mut writer, reader) = connection.open_bi().await.unwrap();
                writer.write_all(&[&frame::greeting()[..], &[1, 0]].concat()).await.unwrap();
                if number % 10 == 0 && service == Service::Tracker {
                    let mut flood = vec![0, 0, frame::encode(&Report::Status)[0]];
                    (0..10_000).for_each(|_| frame::put(&mut flood, &Report::Status));
                    flood.extend([1, 0]);
                    tokio::spawn(async move { while writer.write_all(&flood).await.is_ok() {} });
                    open.push((None, reader));
                } else {
                    open.push((Some(writer), reader));
                }
            }
        }
        open
    });
    let bytes = cluster.file("data", 4 << 20);
    cluster.run("send data --to all").ok();
    assert!(cluster.holds("n1", "data", &bytes));
    assert!(
        cluster.daemon("tracker").peak_memory() < 100 << 20
            && !cluster.daemon("tracker").log().contains("malformed")
    );
}

/// Serves the true manifest, and zeros for each block.
async fn serve_zeros(endpoint: Endpoint, manifest: Vec<u8>) -> Option<()> {
    let (stored, mut frames) = ([frame::greeting(), manifest].concat(), frame::greeting());
    let (mut stored, mut pages) = (FrameReader::new(&stored[..], 1 << 20), 0);
    stored.next::<Spec>().await.unwrap();
    while let Ok(page) = stored.next().await {
        frame::put(&mut frames, &SourceFrame::Page { index: pages, page });
        pages += 1;
    }
    frame::put(
        &mut frames,
        &SourceFrame::Message(ToLeecher::Have { pages, runs: vec![Run { first: 0, count: 8 }] }),
    );
    let (connection, ..) = endpoint.handshake(endpoint.accept().await?).await?;
    let (mut writer, reader) = connection.accept_bi().await.ok()?;
    let mut reader = FrameReader::new(reader, 1 << 16);
    reader.next::<Open>().await.ok()?;
    writer.write_all(&frames).await.ok()?;
    loop {
        if let LeecherFrame::Message(ToSource::Request(block)) = reader.next().await.ok()? {
            let header = BlockHeader { link: writer.id(), block, compressed_bytes: 0 }.to_bytes();
            connection.open_uni().await.ok()?.write_all(&[header, vec![0; BLOCK]].concat()).await.ok()?;
        }
    }
}

#[test]
fn a_source_of_bad_blocks_is_named_and_told_to_check_itself() {
    let mut cluster = Cluster::new(1);
    let bytes = cluster.file("data", 8 * BLOCK);
    cluster.run("send data --to n1").ok();
    let mut store = fs::read_dir(cluster.path("n1/out/.strew")).unwrap().map(|entry| entry.unwrap().path());
    let manifest =
        fs::read(store.find(|path| path.extension().is_some_and(|kind| kind == "manifest")).unwrap());
    cluster.start_peer("n2", "");
    cluster.await_peers(2);
    cluster.daemon("n1").signal(Signal::STOP);

    let runtime = Runtime::new().unwrap();
    let get = runtime.block_on(async {
        let endpoint = Endpoint::server(&key(&cluster, "peer"), LOOPBACK, Service::Peer, b"").unwrap();
        let mut session = connect(&cluster, &key(&cluster, "peer")).await.unwrap();
        let join = samples::join(strew_transport::prove(&samples::signer(), &session.connection));
        session
            .send(&Report::Join(Join { address: endpoint.address(), holdings: Vec::new(), ..join }.into()));
        session.send(&Report::Find { request: 0, what: Wanted::Dest("data".parse().unwrap()) });
        tokio::spawn(serve_zeros(endpoint, manifest.unwrap()));
        let mut get = None;
        loop {
            match session.next().await.unwrap() {
                Order::Found { answer: Found::Here(hold), .. } => {
                    session.send(&Report::Stored {
                        broadcast: hold.spec.broadcast,
                        summary: Default::default(),
                    });
                    get = Some(cluster.spawn("get data copy --data-dir n2/data"));
                }
                Order::Check { .. } => return get.unwrap(),
                _ => {}
            }
        }
    });
    cluster.daemon("tracker").await_log("rogue sent bad data of data to n2");
    assert_eq!(cluster.read("copy"), None);
    cluster.daemon("n1").signal(Signal::CONT);
    get.wait().ok();
    assert_eq!(cluster.read("copy"), Some(bytes));
}

#[test]
fn a_peer_serves_no_publisher() {
    let cluster = Cluster::new(1);
    cluster.run("key issue keys/publisher.pem --role publisher --dest a --ca keys/ca.key").ok();
    Runtime::new().unwrap().block_on(async {
        let endpoint = Endpoint::client(&key(&cluster, "publisher")).unwrap();
        let connection = endpoint.dial(peer_address(&cluster), Service::Peer).unwrap().await.unwrap();
        let is_leechers = |open: &Open| matches!(open.dialler, Dialler::Leecher { .. });
        let mut bytes = frame::greeting();
        frame::put(&mut bytes, &samples::opens().into_iter().find(is_leechers).unwrap());
        let (mut writer, mut reader) = connection.open_bi().await.unwrap();
        writer.write_all(&bytes).await.unwrap();
        reader.read_u8().await.unwrap_err();
        assert!(format!("{:?}", connection.close_reason()).contains("may not fetch"));
    });
}
