//! Variables that only some sites need. Each does in this version what it does in the released one.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::Arc,
    thread,
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::{KEYS, error, is_listing, last_request, listing, send, start_send};
use crate::{
    cluster::{Build, Cluster, has_released, wait_until},
    urls::{TAG, object, other_server, path, redirect, reply, serve},
};

/// The bytes 0 to 31, and their MD5.
const CUSTOMER_KEY: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
const CUSTOMER_KEY_MD5: &str = "tP/LI3N87DFaSk0aoqYgzg==";

fn with_each_build(check: impl Fn(&Cluster)) {
    let mut cluster = Cluster::new(1);
    if has_released() {
        cluster.using(Build::Released, |cluster| check(cluster));
    }
    check(&cluster);
}

/// Serves one object under a certificate that nobody trusts, and returns its URL.
fn serve_untrusted(cluster: &Cluster) -> String {
    let file = cluster.path("keys/peer.pem");
    let chain = CertificateDer::pem_file_iter(&file).unwrap().map(Result::unwrap).collect();
    let key = PrivateKeyDer::from_pem_file(&file).unwrap();
    let builder = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = Arc::new(builder.with_single_cert(chain, key).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
            let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
            let _ = stream.write_all(&object(&head, TAG, b"bytes"));
        }
    });
    url
}

#[test]
fn a_proxy_carries_requests_to_all_hosts_but_the_excluded() {
    with_each_build(|cluster| {
        let server = serve(|head, _| object(head, TAG, b"direct"));
        let proxy = serve(|head, _| object(head, TAG, b"by proxy"));
        let variables = format!("AWS_ENDPOINT_URL=SERVER {KEYS} AWS_PROXY_URL={}", proxy.url);
        send(cluster, &server, &variables, "s3://bucket/key").ok();
        assert!(cluster.holds("n1", "key", b"by proxy"));
        send(cluster, &server, &format!("{variables} AWS_PROXY_EXCLUDES=127.0.0.1"), "s3://bucket/key").ok();
        assert!(cluster.holds("n1", "key", b"direct"));
        if cluster.build == Build::Current {
            send(
                cluster,
                &server,
                &format!("{variables} AWS_PROXY_CA_CERTIFICATE=ca.pem"),
                "s3://bucket/key",
            )
            .fails(1, "as PEM text, and not its path");
        }
    });
}

#[test]
fn a_certificate_goes_unchecked_only_on_request() {
    with_each_build(|cluster| {
        let unused = serve(|_, _| reply(403, "", b""));
        let variables = format!("AWS_ENDPOINT_URL={} {KEYS} NO_PROXY=127.0.0.1", serve_untrusted(cluster));
        let careless = format!("{variables} AWS_ALLOW_INVALID_CERTIFICATES=true");
        send(cluster, &unused, &careless, "s3://bucket/key").ok();
        assert!(cluster.holds("n1", "key", b"bytes"));
        if cluster.build == Build::Current {
            start_send(cluster, &unused, &variables, "s3://bucket/key").await_log("invalid peer certificate");
        }
    });
}

#[test]
fn a_customer_key_is_signed_and_goes_only_to_the_endpoint() {
    const HEADER: &str = "x-amz-server-side-encryption-customer";
    with_each_build(|cluster| {
        let mirror = other_server(|head| object(head, TAG, b"moved"));
        let moved = format!("{}/first", mirror.url);
        let server = serve(move |head, _| match path(head) {
            _ if is_listing(head) => listing(&[("set/a", 5, "STANDARD")], ""),
            "/bucket/moved" => redirect(&moved),
            _ if head.contains(&format!("{HEADER}-key-md5: {CUSTOMER_KEY_MD5}").to_lowercase()) => {
                object(head, TAG, b"bytes")
            }
            _ => error(400, "InvalidRequest", ""),
        });
        let start = format!("AWS_ENDPOINT_URL=SERVER {KEYS} AWS_SERVER_SIDE_ENCRYPTION=sse-c");
        let variables = format!("{start} AWS_SSE_CUSTOMER_KEY_BASE64={CUSTOMER_KEY}");
        send(cluster, &server, &variables, "s3://bucket/set/").ok();
        assert!(cluster.holds("n1", "set/a", b"bytes"));
        let request = last_request(&server);
        assert!(request.contains(&format!("{HEADER}-key: {CUSTOMER_KEY}").to_lowercase()), "{request}");
        assert!(request.contains(&format!(";{HEADER}-algorithm;{HEADER}-key;")), "{request}");

        if cluster.build == Build::Current {
            send(cluster, &server, &variables, "s3://bucket/moved").ok();
            assert!(cluster.holds("n1", "moved", b"moved") && !mirror.has_seen(HEADER));
            for bad in ["", "AWS_SSE_CUSTOMER_KEY_BASE64=?"] {
                send(cluster, &server, &format!("{start} {bad}"), "s3://bucket/set/")
                    .fails(1, "AWS_SSE_CUSTOMER_KEY_BASE64 must hold the key");
            }
        }
    });
}

#[test]
fn a_session_token_has_a_second_name() {
    with_each_build(|cluster| {
        let server = serve(|head, _| object(head, TAG, b"bytes"));
        send(cluster, &server, &format!("AWS_ENDPOINT_URL=SERVER {KEYS} AWS_TOKEN=t1"), "s3://bucket/key")
            .ok();
        assert!(last_request(&server).contains("x-amz-security-token: t1"));
    });
}

#[test]
fn a_directory_bucket_is_sought_in_its_zone() {
    const SOURCE: &str = "s3://fast--use1-az4--x-s3/key";
    with_each_build(|cluster| {
        let server = serve(|head, _| object(head, TAG, b"bytes"));
        let variables = format!("{KEYS} AWS_S3_EXPRESS=true");
        let sending = start_send(cluster, &server, &variables, SOURCE);
        wait_until("the proxy is asked for the zone's host", || {
            server.has_seen("connect fast--use1-az4--x-s3.s3express-use1-az4.us-east-1.amazonaws.com:443")
        });
        drop(sending);
        if cluster.build == Build::Current {
            send(cluster, &server, &format!("AWS_ENDPOINT_URL=SERVER {variables}"), SOURCE).ok();
            assert!(last_request(&server).contains("/us-east-1/s3express/aws4_request"));
            send(cluster, &server, &variables, "s3://plain/key").fails(1, "NAME--ZONE--x-s3");
        }
    });
}

#[test]
fn a_metadata_service_without_sessions_is_used_only_on_request() {
    with_each_build(|cluster| {
        let keys = r#"{"AccessKeyId": "k", "SecretAccessKey": "s", "Token": "t", "Expiration": "2999-01-01T00:00:00Z"}"#;
        let server = serve(|head, _| match path(head) {
            "/latest/meta-data/iam/security-credentials/" => reply(200, "", b"role"),
            "/latest/meta-data/iam/security-credentials/role" => reply(200, "", keys.as_bytes()),
            _ => reply(403, "", b""),
        });
        send(cluster, &server, "", "s3://bucket/key").fails(1, "403");
        assert!(!server.has_seen("security-credentials"));
        let _sending = start_send(cluster, &server, "AWS_IMDSV1_FALLBACK=true", "s3://bucket/key");
        wait_until("the proxy is asked for AWS", || {
            server.has_seen("connect s3.us-east-1.amazonaws.com:443")
        });
    });
}
