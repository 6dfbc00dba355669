//! Election and records in etcd, through its JSON gateway, which takes no generated code.
//!
//! The leader holds one key under a lease. The revision at which it made that key is its epoch, and
//! each of its writes is conditional on that.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use serde_json::{Value, json};
use strew_protocol::{
    Invalid,
    database::{Entry, Update},
    invalid, lock, signing,
};
use tokio::{
    task::JoinSet,
    time::{self, Instant},
};
use tracing::{info, warn};

const LEASE: Duration = Duration::from_secs(4);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
const CAMPAIGN_INTERVAL: Duration = Duration::from_millis(250);
/// A member that hangs must leave time to ask another before the lease ends.
const RENEWAL_PATIENCE: Duration = Duration::from_millis(1200);
const REQUEST_PATIENCE: Duration = Duration::from_secs(3);
/// By default, etcd takes 128 operations and 1.5 MiB in one request. A larger record is cut up.
const OPERATIONS_MAX: usize = 100;
const CHUNK_BYTES: usize = 512 << 10;
const PAGE_KEYS: usize = 500;

pub struct EtcdConfig {
    pub urls: Vec<String>,
    /// PEM files: whom to trust, and our certificate with its key.
    pub authority: Option<PathBuf>,
    pub identity: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Etcd {
    http: reqwest::Client,
    urls: Arc<[String]>,
    /// Moves on with each failure.
    turn: Arc<AtomicUsize>,
    prefix: String,
}

pub struct Lease {
    etcd: Etcd,
    id: u64,
    epoch: u64,
    ends_at: Arc<Mutex<Instant>>,
    /// The records that are cut up, each with the tag of its chunks.
    large: BTreeMap<Vec<u8>, u64>,
    renewing: JoinSet<()>,
}

/// Starts a record's value in etcd.
const WHOLE: u8 = 0;
const CUT_UP: u8 = 1;

impl Etcd {
    pub fn new(config: EtcdConfig, cluster: u64) -> Result<Self, Invalid> {
        let complete = |url: &String| {
            let (url, scheme) =
                (url.trim().trim_end_matches('/'), if url.contains("://") { "" } else { "http://" });
            match reqwest::Url::parse(&format!("{scheme}{url}")) {
                Ok(parsed) if matches!(parsed.scheme(), "http" | "https") && parsed.username().is_empty() => {
                    Ok(format!("{scheme}{url}"))
                }
                _ => invalid!("--etcd takes URLs such as https://etcd1:2379, with no user or password"),
            }
        };
        let urls = config.urls.iter().map(complete).collect::<Result<_, Invalid>>()?;
        let read = |path: PathBuf| {
            std::fs::read(&path).map_err(|error| Invalid(format!("cannot read {}: {error}", path.display())))
        };
        let unusable = |error| Invalid(format!("cannot use the certificates for etcd: {error}"));
        let mut http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        if let Some(path) = config.authority {
            http =
                http.tls_certs_only(reqwest::Certificate::from_pem_bundle(&read(path)?).map_err(unusable)?);
        } else if config.urls.iter().all(|url| !url.contains("https://")) {
            http = http.tls_certs_only([]);
        }
        if let Some(path) = config.identity {
            http = http.identity(reqwest::Identity::from_pem(&read(path)?).map_err(unusable)?);
        }
        let prefix = format!("strew/{cluster:016x}/");
        Ok(Self { http: http.build().map_err(unusable)?, urls, turn: Arc::default(), prefix })
    }

    /// Returns when this tracker leads.
    pub async fn campaign(&self) -> Lease {
        let mut said = None;
        loop {
            let problem = match self.try_to_lead().await {
                Ok(Some(lease)) => {
                    info!("leading, in epoch {}", lease.epoch);
                    return lease;
                }
                tried => tried.err(),
            };
            match &problem {
                _ if said.as_ref() == Some(&problem.is_some()) => {}
                Some(why) => warn!("{why}; still trying"),
                None => info!("standing by, since another tracker leads"),
            }
            said = Some(problem.is_some());
            time::sleep(CAMPAIGN_INTERVAL).await;
        }
    }

    async fn try_to_lead(&self) -> Result<Option<Lease>, String> {
        let leader = self.key("leader", &[]);
        if self.call("kv/range", &json!({ "key": leader }), REQUEST_PATIENCE).await?["kvs"].is_array() {
            return Ok(None);
        }
        let ends_at = Arc::new(Mutex::new(Instant::now() + LEASE));
        let id = number(
            &self.call("lease/grant", &json!({ "TTL": LEASE.as_secs() }), REQUEST_PATIENCE).await?["ID"],
        );
        let put = json!({ "request_put": { "key": leader, "lease": id.to_string() } });
        let answer = self.call("kv/txn", &self.transaction(0, &[put]), REQUEST_PATIENCE).await?;
        Ok((answer["succeeded"] == true).then(|| Lease {
            etcd: self.clone(),
            id,
            epoch: number(&answer["header"]["revision"]),
            renewing: [self.clone().renew(id, ends_at.clone())].into_iter().collect(),
            ends_at,
            large: BTreeMap::new(),
        }))
    }

    /// Our count starts before etcd's, so we stop leading before another can begin.
    async fn renew(self, id: u64, ends_at: Arc<Mutex<Instant>>) {
        loop {
            time::sleep(RENEWAL_INTERVAL).await;
            let asked_at = Instant::now();
            let answer =
                self.call("lease/keepalive", &json!({ "ID": id.to_string() }), RENEWAL_PATIENCE).await;
            if let Some(result) = answer.as_ref().ok().and_then(|answer| answer.get("result")) {
                *lock(&ends_at) = asked_at + LEASE.min(Duration::from_secs(number(&result["TTL"])));
            }
        }
    }

    fn transaction(&self, epoch: u64, operations: &[Value]) -> Value {
        let (key, epoch) = (self.key("leader", &[]), epoch.to_string());
        json!({ "compare": [{ "key": key, "target": "CREATE", "result": "EQUAL", "create_revision": epoch }], "success": operations })
    }

    fn key(&self, kind: &str, rest: &[u8]) -> String {
        BASE64.encode([self.prefix.as_bytes(), kind.as_bytes(), rest].concat())
    }

    async fn call(&self, path: &str, request: &Value, patience: Duration) -> Result<Value, String> {
        let turn = self.turn.load(Relaxed);
        let url = &self.urls[turn % self.urls.len()];
        let ask = async {
            let request =
                self.http.post(format!("{url}/v3/{path}")).timeout(patience).body(request.to_string());
            let response = request.send().await?;
            let (status, bytes) = (response.status(), response.bytes().await?);
            match serde_json::from_slice::<Value>(&bytes) {
                Ok(answer) if status.is_success() => Ok(answer),
                answer => {
                    Err(format!("{status} {}", answer.unwrap_or_default()["message"].as_str().unwrap_or(""))
                        .into())
                }
            }
        };
        ask.await.map_err(|error: Box<dyn std::error::Error + Send + Sync>| {
            self.turn.store(turn + 1, Relaxed);
            let causes =
                std::iter::successors(Some(&*error as &dyn std::error::Error), |error| error.source());
            format!(
                "cannot use etcd at {url}: {}",
                causes.last().map(ToString::to_string).unwrap_or_default()
            )
        })
    }
}

impl Lease {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub async fn read(&mut self) -> Result<Vec<Entry>, String> {
        let (mut entries, mut chunks) = (Vec::new(), self.list("chunks").await?);
        for (key, value) in self.list("records").await? {
            let value = match value.split_first() {
                Some((&WHOLE, value)) => value.into(),
                Some((&CUT_UP, tag)) if let Ok(bytes) = tag.try_into() => {
                    self.large.insert(key.clone(), u64::from_be_bytes(bytes));
                    chunks
                        .extract_if(.., |(key, _)| key.starts_with(tag))
                        .flat_map(|(_, chunk)| chunk)
                        .collect()
                }
                _ => value,
            };
            entries.push((key, value));
        }
        // A leader has died between a record's chunks and the record.
        for (key, _) in chunks {
            self.transact(&[json!({ "request_delete_range": { "key": self.etcd.key("chunks/", &key) } })])
                .await?;
        }
        Ok(entries)
    }

    async fn list(&self, kind: &str) -> Result<Vec<Entry>, String> {
        let (mut entries, start) = (Vec::<Entry>::new(), self.etcd.prefix.len() + kind.len() + 1);
        loop {
            let after = entries.last().map(|(key, _)| [&key[..], &[0]].concat()).unwrap_or_default();
            // In ASCII, 0 follows the slash.
            let (first, end) = (self.etcd.key(&format!("{kind}/"), &after), self.etcd.key(kind, b"0"));
            let page = self
                .insist("kv/range", &json!({ "key": first, "range_end": end, "limit": PAGE_KEYS }))
                .await?;
            let bytes = |text: &Value| BASE64.decode(text.as_str().unwrap_or("")).unwrap_or_default();
            for pair in page["kvs"].as_array().into_iter().flatten() {
                entries.push((
                    bytes(&pair["key"]).get(start..).unwrap_or_default().into(),
                    bytes(&pair["value"]),
                ));
            }
            if page["more"] != true {
                return Ok(entries);
            }
        }
    }

    /// A leader that dies meanwhile leaves some first part of the updates.
    pub async fn commit(&mut self, updates: Vec<Update>) -> Result<(), String> {
        let (mut operations, mut keys, mut bytes) = (Vec::new(), BTreeSet::new(), 0);
        for (key, value) in updates {
            // etcd refuses a transaction that writes one key twice.
            if operations.len() >= OPERATIONS_MAX || bytes > CHUNK_BYTES || keys.contains(&key) {
                self.transact(&std::mem::take(&mut operations)).await?;
                (keys, bytes) = Default::default();
            }
            if let Some(tag) = self.large.remove(&key) {
                let [first, end] = [tag, tag + 1].map(|tag| self.etcd.key("chunks/", &tag.to_be_bytes()));
                operations.push(json!({ "request_delete_range": { "key": first, "range_end": end } }));
            }
            let name = self.etcd.key("records/", &key);
            operations.push(match value {
                None => json!({ "request_delete_range": { "key": name } }),
                Some(value) => {
                    let stored = self.stage(&key, &value).await?;
                    bytes += key.len() + stored.len();
                    json!({ "request_put": { "key": name, "value": BASE64.encode(stored) } })
                }
            });
            keys.insert(key);
        }
        if !operations.is_empty() {
            self.transact(&operations).await?;
        }
        self.check()
    }

    /// Returns what stands for the value.
    async fn stage(&mut self, key: &[u8], value: &[u8]) -> Result<Vec<u8>, String> {
        if value.len() <= CHUNK_BYTES {
            return Ok([&[WHOLE], value].concat());
        }
        let tag = u64::from_le_bytes(signing::random()) >> 1;
        for (index, chunk) in (0_u64..).zip(value.chunks(CHUNK_BYTES)) {
            let name = self.etcd.key("chunks/", &[tag.to_be_bytes(), index.to_be_bytes()].concat());
            self.transact(&[json!({ "request_put": { "key": name, "value": BASE64.encode(chunk) } })])
                .await?;
        }
        self.large.insert(key.into(), tag);
        Ok([&[CUT_UP][..], &tag.to_be_bytes()].concat())
    }

    async fn transact(&self, operations: &[Value]) -> Result<(), String> {
        let answer = self.insist("kv/txn", &self.etcd.transaction(self.epoch, operations)).await?;
        if answer["succeeded"] == true { Ok(()) } else { Err("another tracker has been elected".into()) }
    }

    /// Tries every member. All requests are safe to repeat.
    async fn insist(&self, path: &str, request: &Value) -> Result<Value, String> {
        let give_up_at = Instant::now() + 2 * LEASE;
        loop {
            self.check()?;
            match self.etcd.call(path, request, REQUEST_PATIENCE).await {
                Err(_) if Instant::now() < give_up_at => time::sleep(CAMPAIGN_INTERVAL).await,
                answer => return answer,
            }
        }
    }

    fn check(&self) -> Result<(), String> {
        if Instant::now() < *lock(&self.ends_at) {
            Ok(())
        } else {
            Err("its lease in etcd has run out".into())
        }
    }

    /// Spares the next leader the wait.
    pub async fn give_up(mut self) {
        self.renewing.abort_all();
        let _ = self.etcd.call("lease/revoke", &json!({ "ID": self.id.to_string() }), RENEWAL_PATIENCE).await;
    }
}

/// The gateway writes 64-bit numbers as text, and leaves out zeros.
fn number(value: &Value) -> u64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}
