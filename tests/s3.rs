//! S3 as sites really have it: regions, profiles, narrow rights and odd keys.

#[path = "s3/site_variables.rs"]
mod site_variables;

use std::fs;

use serde_json::json;

use crate::{
    cluster::{Cluster, Ended, Process},
    urls::{Server, TAG, cut, object, other_server, path, redirect, reply, serve},
};

const KEYS: &str = "AWS_ACCESS_KEY_ID=key AWS_SECRET_ACCESS_KEY=secret";

/// `variables` is split at spaces. The scratch folder is the home, and the metadata service and the
/// proxy for https are `server`, so that no mistake can lead anywhere else.
fn start_send(cluster: &Cluster, server: &Server, variables: &str, line: &str) -> Process {
    let mut command = cluster.command(&format!("send {line} --to all"));
    command.env("HOME", cluster.path("")).env("HTTPS_PROXY", &server.url);
    command.env("AWS_METADATA_ENDPOINT", &server.url).env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &server.url);
    let variables = variables.replace("URL=SERVER", &format!("URL={}", server.url));
    command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
    cluster.start(&mut command)
}

fn send(cluster: &Cluster, server: &Server, variables: &str, line: &str) -> Ended {
    start_send(cluster, server, variables, line).wait()
}

fn send_with_keys(cluster: &Cluster, server: &Server, line: &str) -> Ended {
    send(cluster, server, &format!("AWS_ENDPOINT_URL=SERVER {KEYS}"), line)
}

fn error(status: u16, code: &str, more: &str) -> Vec<u8> {
    let body = format!("<Error><Code>{code}</Code><Message>No.</Message>{more}</Error>");
    reply(status, "", body.as_bytes())
}

/// Each object has a key as XML spells it, a size and a storage class.
fn listing(objects: &[(&str, usize, &str)], more: &str) -> Vec<u8> {
    let mut body = format!("<?xml version=\"1.0\"?>\n<ListBucketResult xmlns=\"urn:s3\">{more}");
    for (key, size, class) in objects {
        body += &format!(
            "<Contents><Key>{key}</Key><Size>{size}</Size><ETag>&quot;1&quot;</ETag>\
             <LastModified>2026-01-01T00:00:00Z</LastModified><StorageClass>{class}</StorageClass></Contents>"
        );
    }
    reply(200, "", (body + "</ListBucketResult>").as_bytes())
}

fn is_listing(head: &str) -> bool {
    path(head).contains("list-type=2")
}

fn last_request(server: &Server) -> String {
    server.requests.lock().unwrap().last().unwrap().clone()
}

#[test]
fn a_bucket_in_another_region_is_found() {
    let server = serve(|head, _| match path(head) {
        _ if head.contains("/eu-west-3/s3/") && is_listing(head) => listing(&[("set/a", 5, "STANDARD")], ""),
        _ if head.contains("/eu-west-3/s3/") => object(head, TAG, b"bytes"),
        "/in-body/key" => error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-3</Region>"),
        "/bad/key" => reply(301, "x-amz-bucket-region: host.example/\r\n", b""),
        _ => reply(301, "x-amz-bucket-region: eu-west-3\r\n", b""),
    });
    let cluster = Cluster::new(1);
    for (source, dest) in [("moved/one", "one"), ("moved/set/", "set/a"), ("in-body/key", "key")] {
        send_with_keys(&cluster, &server, &format!("s3://{source}")).ok();
        assert!(cluster.holds("n1", dest, b"bytes"), "{source}");
    }
    send_with_keys(&cluster, &server, "s3://bad/key")
        .fails(1, "does not serve this bucket in the region us-east-1");
}

#[test]
fn rights_may_be_limited_to_a_prefix() {
    let server = serve(|head, _| match path(head) {
        path if path.ends_with("prefix=team%2f") => listing(&[("team/a", 5, "STANDARD")], ""),
        "/bucket/team/a" | "/bucket/unlisted" => object(head, TAG, b"bytes"),
        "/bucket/empty" => error(416, "InvalidRange", ""),
        _ => error(403, "AccessDenied", ""),
    });
    let cluster = Cluster::new(1);
    for key in ["team", "team/", "unlisted", "empty"] {
        send_with_keys(&cluster, &server, &format!("s3://bucket/{key}")).ok();
    }
    assert!(cluster.holds("n1", "team/a", b"bytes") && cluster.holds("n1", "unlisted", b"bytes"));
    assert!(cluster.holds("n1", "empty", b""));
    send_with_keys(&cluster, &server, "s3://bucket/typo")
        .fails(1, "a key that does not exist gets this answer");
}

#[test]
fn an_archived_object_is_named_before_anything_is_sent() {
    let server = serve(|head, _| match path(head) {
        path if path.ends_with("prefix=set%2f") => listing(
            &[("set/a", 5, "STANDARD"), ("set/back", 5, "GLACIER"), ("set/old", 5, "DEEP_ARCHIVE")],
            "",
        ),
        // A listing does not show which tier of this class an object is in.
        path if path.ends_with("prefix=tiers%2f") => listing(&[("tiers/old", 5, "INTELLIGENT_TIERING")], ""),
        path if path.ends_with("/old") => error(403, "InvalidObjectState", ""),
        _ => object(head, TAG, b"bytes"),
    });
    let cluster = Cluster::new(1);
    send_with_keys(&cluster, &server, "s3://bucket/set/").fails(1, "set/old: it is archived");
    assert!(!server.has_seen("/bucket/set/a "));
    send_with_keys(&cluster, &server, "s3://bucket/set/old").fails(1, "set/old: it is archived");
    send_with_keys(&cluster, &server, "s3://bucket/tiers/").fails(1, "tiers/old: it is archived");
    send_with_keys(&cluster, &server, "s3://bucket/set/ --exclude old").ok();
    assert!(cluster.holds("n1", "set/back", b"bytes"));
}

#[test]
fn odd_keys_are_delivered_or_can_be_excluded() {
    let server = serve(|head, _| match path(head) {
        path if path.ends_with("prefix=raw%2f") => {
            let keys = ["raw/Icon&#13;", "raw/ a+b%20 ", "raw/tmp//x", "raw/tmp/../y"];
            listing(&keys.map(|key| (key, 5, "STANDARD")), "")
        }
        path if path.ends_with("prefix=coded%2f") => {
            let objects = [("coded/a+b%2B%01", 5, "STANDARD"), ("coded/folder/", 0, "STANDARD")];
            listing(&objects, "<EncodingType>url</EncodingType>")
        }
        "/bucket/raw/icon%0d" | "/bucket/raw/%20a%2bb%2520%20" | "/bucket/coded/a%20b%2b%01" => {
            object(head, TAG, b"bytes")
        }
        _ => error(404, "NoSuchKey", ""),
    });
    let cluster = Cluster::new(1);
    send_with_keys(&cluster, &server, "s3://bucket/raw/").fails(1, "\"tmp//x\"");
    send_with_keys(&cluster, &server, "s3://bucket/raw/ --exclude tmp --exclude Icon*").ok();
    assert!(cluster.holds("n1", "raw/ a+b%20 ", b"bytes") && cluster.read("n1/out/raw/Icon\r").is_none());
    send_with_keys(&cluster, &server, "s3://bucket/raw/ --exclude tmp").ok();
    assert!(cluster.holds("n1", "raw/Icon\r", b"bytes"));
    send_with_keys(&cluster, &server, "s3://bucket/coded/").ok();
    assert!(cluster.holds("n1", "coded/a b+\x01", b"bytes") && cluster.path("n1/out/coded/folder").is_dir());
}

#[test]
fn a_listing_that_is_not_whole_delivers_nothing() {
    let server = serve(|head, _| match path(head) {
        path if path.contains("continuation-token=") => reply(200, "", b"<html><body>Log in</body></html>"),
        path if path.ends_with("prefix=paged%2f") => {
            listing(&[("paged/a", 0, "STANDARD")], "<NextContinuationToken>2</NextContinuationToken>")
        }
        _ => listing(&[("short/a", 0, "STANDARD")], "<IsTruncated>true</IsTruncated>"),
    });
    let cluster = Cluster::new(1);
    send_with_keys(&cluster, &server, "s3://bucket/paged/").fails(1, "not an S3 listing");
    send_with_keys(&cluster, &server, "s3://bucket/short/").fails(1, "names no next page");
}

#[test]
fn a_session_token_follows_no_redirect_and_is_never_shown() {
    let other = other_server(|head| object(head, TAG, b"bytes"));
    let elsewhere = format!("{}/first", other.url);
    let server = serve(move |head, _| match path(head) {
        "/bucket/key" => redirect(&elsewhere),
        _ => error(403, "SignatureDoesNotMatch", "<CanonicalRequest>session-1</CanonicalRequest>"),
    });
    let cluster = Cluster::new(1);
    let variables = format!("AWS_ENDPOINT_URL=SERVER {KEYS} AWS_SESSION_TOKEN=session-1");
    send(&cluster, &server, &variables, "s3://bucket/key").ok();
    assert!(server.has_seen("session-1") && !other.has_seen("session-1") && !other.has_seen("authorization"));
    let ended = send(&cluster, &server, &variables, "s3://bucket/other").fails(1, "SignatureDoesNotMatch");
    assert!(!ended.stderr.contains("session-1"));
}

#[test]
fn no_role_goes_to_another_endpoint() {
    let server = serve(|head, _| match path(head) {
        "/bucket/key" => object(head, TAG, b"bytes"),
        _ => error(403, "AccessDenied", ""),
    });
    let cluster = Cluster::new(1);
    fs::write(cluster.path("token"), "token").unwrap();
    fs::write(cluster.path("config"), "[default]\nrole_arn = r\ncredential_source = Ec2InstanceMetadata")
        .unwrap();
    let container = format!("AWS_CONTAINER_CREDENTIALS_FULL_URI={}/role", server.url);
    let sts = server.url.replace("http", "https");
    let roles = [
        String::new(),
        "AWS_CONFIG_FILE=config".into(),
        format!("{container} AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=token"),
        container,
        format!("AWS_WEB_IDENTITY_TOKEN_FILE=token AWS_ROLE_ARN=r AWS_ENDPOINT_URL_STS={sts}"),
    ];
    for role in roles {
        send(&cluster, &server, &format!("AWS_ENDPOINT_URL=SERVER {role}"), "s3://bucket/key").ok();
    }
    send(&cluster, &server, "AWS_ENDPOINT_URL=SERVER", "s3://bucket/private")
        .fails(1, "only with AWS itself");
    for head in server.requests.lock().unwrap().iter() {
        assert!(path(head).starts_with("/bucket") && !head.contains("authorization"), "{head}");
    }
}

#[test]
fn bad_variables_are_named() {
    let server = serve(|head, _| object(head, TAG, b"bytes"));
    let cluster = Cluster::new(1);
    let cases = [
        ("AWS_ENDPOINT_URL=", "AWS_ENDPOINT_URL is empty"),
        ("AWS_ENDPOINT_URL_S3=", "AWS_ENDPOINT_URL_S3 is empty"),
        ("AWS_ENDPOINT_URL=127.0.0.1:1", "AWS_ENDPOINT_URL is not an http"),
        ("AWS_ENDPOINT_URL=localhost:1", "AWS_ENDPOINT_URL is not an http"),
        ("AWS_ENDPOINT_URL=http://", "AWS_ENDPOINT_URL is not an http"),
        ("AWS_REGION=eu/west", "not a region"),
        ("AWS_ACCESS_KEY_ID=", "AWS_ACCESS_KEY_ID is missing or empty"),
        ("AWS_SECRET_ACCESS_KEY=", "AWS_SECRET_ACCESS_KEY is missing or empty"),
        ("AWS_SESSION_TOKEN=a\nb", "AWS_SESSION_TOKEN holds"),
        ("AWS_SKIP_SIGNATURE=maybe", "true or false"),
    ];
    let usual = format!("AWS_ENDPOINT_URL=SERVER {KEYS}");
    for (variable, cause) in cases {
        send(&cluster, &server, &format!("{usual} {variable}"), "s3://bucket/key").fails(1, cause);
    }
    send(&cluster, &server, "AWS_ENDPOINT_URL=SERVER AWS_CONFIG_FILE=/dev/zero", "s3://bucket/key")
        .fails(1, "limit of 4 MiB");
    assert!(!server.has_seen(""));
    send(
        &cluster,
        &server,
        &format!("{usual} AWS_REGION= AWS_SESSION_TOKEN= AWS_PROFILE="),
        "s3://bucket/key",
    )
    .ok();
}

#[test]
fn profiles_give_keys_a_region_and_an_endpoint() {
    let server = serve(|head, _| object(head, TAG, b"bytes"));
    let cluster = Cluster::new(1);
    let url = &server.url;
    let config = format!(
        "\u{feff}# Ours\n[default]\nregion=eu-north-1\nendpoint_url = {url}\n\n\
         [profile \"lab\"]\n  services = lab\n  s3 =\n    region = wrong\n  AWS_ACCESS_KEY_ID = lab\n  aws_secret_access_key: a#b\n\
         [services lab]\ns3 =\n  endpoint_url = {url}\n\
         [profile half]\nendpoint_url = {url}\naws_access_key_id = half\n\
         [profile typo]\naws_secret_access_key hush\n"
    );
    let credentials =
        "[default]\naws_access_key_id = \"usual\"\naws_secret_access_key = s\naws_session_token = t1\n";
    fs::create_dir(cluster.path(".aws")).unwrap();
    fs::write(cluster.path(".aws/config"), config.replace('\n', "\r\n")).unwrap();
    fs::write(cluster.path(".aws/credentials"), credentials).unwrap();
    let cases = [
        ("", ["credential=usual/", "/eu-north-1/", "token: t1"]),
        ("AWS_PROFILE=lab", ["credential=lab/", "/us-east-1/", "x-amz-date, "]),
        (KEYS, ["credential=key/", "/eu-north-1/", "x-amz-date, "]),
    ];
    for (variables, wanted) in cases {
        send(&cluster, &server, variables, "s3://bucket/key").ok();
        let head = last_request(&server);
        assert!(wanted.iter().all(|text| head.contains(text)), "{head}");
    }
    let refusals = [
        ("half", "aws_secret_access_key in the AWS profile"),
        ("typo", "[profile typo]"),
        ("x", "no AWS profile"),
    ];
    for (name, cause) in refusals {
        let variables = format!("AWS_ENDPOINT_URL=SERVER AWS_PROFILE={name}");
        assert!(
            !send(&cluster, &server, &variables, "s3://bucket/key").fails(1, cause).stderr.contains("hush")
        );
    }
}

#[test]
fn keys_from_a_command_are_renewed_when_they_expire() {
    let server = serve(|head, _| object(head, TAG, b"bytes"));
    let cluster = Cluster::new(1);
    let script = r#"
        echo >> runs
        printf '{"Version": 1, "AccessKeyId": "run%d", "SecretAccessKey": "s", "Expiration": "%s-01-01T00:00:00+00:00"}' \
            "$(wc -l < runs)" "${1?}"
    "#;
    fs::write(cluster.path("keys.sh"), script).unwrap();
    let with = |year: &str| {
        fs::write(cluster.path("config"), format!("[default]\ncredential_process = /bin/sh keys.sh {year}"))
            .unwrap();
        fs::write(cluster.path("runs"), "").unwrap();
        send(&cluster, &server, "AWS_ENDPOINT_URL=SERVER AWS_CONFIG_FILE=config", "s3://bucket/key")
    };
    for (year, key) in [("2999", "credential=run1/"), ("2001", "credential=run2/")] {
        with(year).ok();
        assert!(last_request(&server).contains(key), "{year}");
    }
    with("").fails(1, "cannot get AWS keys from the profile's credential_process");
}

#[test]
fn an_s3_object_that_changes_between_two_ranges_is_not_delivered() {
    const SIZE: usize = 9 << 20;
    let server = serve(|head, _| {
        let facts = |tag| format!("{tag}last-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n");
        match head.split_once("range: bytes=") {
            None => cut(reply(200, &facts(TAG), &vec![0; SIZE]), SIZE),
            Some((_, range)) if range.starts_with("0-") => reply(
                206,
                &format!("{}content-range: bytes 0-8388607/{SIZE}\r\n", facts(TAG)),
                &vec![0; 8 << 20],
            ),
            Some(_) if head.contains("if-match: \"1\"") => reply(412, "", b""),
            Some(_) => reply(
                206,
                &format!("{}content-range: bytes 8388608-{}/{SIZE}\r\n", facts(TAG), SIZE - 1),
                &vec![1; 1 << 20],
            ),
        }
    });
    let cluster = Cluster::new(1);
    send_with_keys(&cluster, &server, "s3://bucket/key").fails(1, "changed while it was being read");
    assert_eq!(cluster.json("ls"), json!([]));
}

#[test]
fn a_broken_profile_is_no_obstacle_when_the_variables_have_the_keys() {
    let cluster = Cluster::new(1);
    let server = serve(|head, _| object(head, "ETag: \"1\"\r\n", b"bytes"));
    fs::create_dir(cluster.path(".aws")).unwrap();
    fs::write(cluster.path(".aws/config"), b"# caf\xe9\n").unwrap();
    let sent = send_with_keys(&cluster, &server, "s3://bucket/data").ok();
    assert!(
        sent.stderr.contains("going by the AWS variables alone") && cluster.holds("n1", "data", b"bytes")
    );
}
