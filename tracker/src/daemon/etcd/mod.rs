//! The election in etcd, and the writes that it entitles to.
//!
//! The leader holds one key under a lease. The revision at which it made that key is its epoch.
//!
//! etcd may apply a request long after it has timed out. So each write also writes the leader's key, and is
//! conditional on that key's epoch and version: it is applied at most once, and never after a later write
//! or election. Other trackers only look whether the key exists.

mod client;
mod records;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use serde_json::{Value, json};
use strew_protocol::{Invalid, lock};
use tokio::{
    task::JoinSet,
    time::{self, Instant},
};
use tracing::info;

use self::client::{Client, ErrorKind};
pub use self::{client::EtcdConfig, records::Records};
use super::storage::Failure;

const LEASE: Duration = Duration::from_secs(4);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A refusal lasts until someone acts, and each check of a password costs etcd 100 ms.
const REFUSED_INTERVAL: Duration = Duration::from_secs(1);
/// A member that hangs must leave time to ask another before the lease ends.
const RENEWAL_TIMEOUT: Duration = Duration::from_millis(1200);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Etcd {
    client: Arc<Client>,
    prefix: String,
}

pub struct Lease {
    etcd: Etcd,
    id: u64,
    /// Of the leader's key. Both are 0 before the election, as etcd has them for a key that does not exist.
    epoch: u64,
    version: u64,
    /// The outcome of every write so far is known.
    is_settled: bool,
    ends_at: Arc<Mutex<Instant>>,
    renewing: JoinSet<()>,
}

impl Etcd {
    pub fn new(config: EtcdConfig, cluster: u64) -> Result<Self, Invalid> {
        Ok(Self { client: Client::new(config)?.into(), prefix: format!("strew/{cluster:016x}/") })
    }

    /// Returns when this tracker leads.
    pub async fn campaign(&self) -> Lease {
        let mut is_standing_by = false;
        loop {
            let mut pause = RETRY_INTERVAL;
            match self.try_to_lead().await {
                Ok(Some(lease)) => {
                    info!("leading, in epoch {}", lease.epoch);
                    return lease;
                }
                Ok(None) if is_standing_by => {}
                Ok(None) => {
                    info!("standing by, since another tracker leads");
                    is_standing_by = true;
                }
                Err(kind) => {
                    is_standing_by = false;
                    // An etcd that is restored from a backup lets a token from before time out.
                    self.client.forget_token();
                    if kind != ErrorKind::Unavailable {
                        pause = REFUSED_INTERVAL;
                    }
                }
            }
            time::sleep(pause).await;
        }
    }

    pub async fn has_record(&self, key: &[u8]) -> bool {
        let request = json!({ "key": self.key("records/", key) });
        self.client
            .call("kv/range", &request, REQUEST_TIMEOUT)
            .await
            .is_ok_and(|answer| answer["kvs"].is_array())
    }

    /// `None` means that another tracker leads. Errors are in the log already.
    async fn try_to_lead(&self) -> Result<Option<Lease>, ErrorKind> {
        let call = |path, request| async move {
            self.client.call(path, &request, REQUEST_TIMEOUT).await.map_err(|error| error.kind)
        };
        let leader = call("kv/range", json!({ "key": self.leader_key() })).await?;
        if leader["kvs"].is_array() {
            return Ok(None);
        }
        let ends_at = Arc::new(Mutex::new(Instant::now() + LEASE));
        let granted = call("lease/grant", json!({ "TTL": LEASE.as_secs() })).await?;
        let id = number(&granted["ID"]);
        let renewing = [self.clone().renew(id, ends_at.clone())].into_iter().collect();
        let mut lease =
            Lease { etcd: self.clone(), id, epoch: 0, version: 0, is_settled: true, ends_at, renewing };
        if lease.write(Vec::new()).await.is_ok() {
            return Ok(Some(lease));
        }
        // Without its lease, a bid that is still on its way fails.
        lease.give_up().await;
        Err(ErrorKind::Unavailable)
    }

    /// Our count starts before etcd's, so we stop leading before another can begin.
    async fn renew(self, id: u64, ends_at: Arc<Mutex<Instant>>) {
        let request = json!({ "ID": id.to_string() });
        loop {
            time::sleep(RENEWAL_INTERVAL).await;
            let asked_at = Instant::now();
            let answer = self.client.call("lease/keepalive", &request, RENEWAL_TIMEOUT).await;
            if let Some(result) = answer.as_ref().ok().and_then(|answer| answer.get("result")) {
                *lock(&ends_at) = asked_at + LEASE.min(Duration::from_secs(number(&result["TTL"])));
            }
        }
    }

    fn leader_key(&self) -> String {
        self.key("leader", &[])
    }

    fn key(&self, kind: &str, rest: &[u8]) -> String {
        BASE64.encode([self.prefix.as_bytes(), kind.as_bytes(), rest].concat())
    }
}

impl Lease {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Applies the operations in one step, with the next version of the leader's key. The first write is the
    /// election.
    ///
    /// After a failure, they may have been applied. The next write must then have no operations: it
    /// settles the matter, but cannot tell whether it or the failed one has moved the version.
    pub async fn write(&mut self, mut operations: Vec<Value>) -> Result<(), Failure> {
        assert!(self.is_settled || operations.is_empty(), "a failed write is settled before the next");
        self.is_settled = false;
        let key = self.etcd.leader_key();
        let read_key = json!({ "request_range": { "key": key } });
        operations.push(json!({ "request_put": { "key": key, "lease": self.id.to_string() } }));
        operations.push(read_key.clone());
        let transaction = json!({
            "compare": [
                { "key": key, "target": "CREATE", "result": "EQUAL", "create_revision": self.epoch.to_string() },
                { "key": key, "target": "VERSION", "result": "EQUAL", "version": self.version.to_string() },
            ],
            "success": operations,
            "failure": [read_key],
        });
        let answer = self.call_until_answered("kv/txn", |_| transaction.clone()).await?;
        // The key tells whether this try or an earlier one was applied.
        let last = answer["responses"].as_array().and_then(|responses| responses.last());
        let leader = &last.unwrap_or(&Value::Null)["response_range"]["kvs"][0];
        if number(&leader["lease"]) != self.id || number(&leader["version"]) != self.version + 1 {
            return Err(Failure::Deposed("another tracker has been elected".into()));
        }
        self.epoch = number(&leader["create_revision"]);
        self.version += 1;
        self.is_settled = true;
        Ok(())
    }

    /// Tries member after member. `request` is given the number of tries that have failed.
    async fn call_until_answered(
        &self,
        path: &'static str,
        mut request: impl FnMut(u32) -> Value,
    ) -> Result<Value, Failure> {
        let give_up_at = Instant::now() + 2 * LEASE;
        let mut failures = 0;
        loop {
            self.check()?;
            match self.etcd.client.call(path, &request(failures), REQUEST_TIMEOUT).await {
                Ok(answer) => return Ok(answer),
                Err(error) if error.kind == ErrorKind::Full => {
                    return Err(Failure::Unwritable(error.to_string()));
                }
                Err(error) if Instant::now() >= give_up_at => {
                    return Err(Failure::Deposed(error.to_string()));
                }
                Err(_) => time::sleep(RETRY_INTERVAL).await,
            }
            failures += 1;
        }
    }

    fn check(&self) -> Result<(), Failure> {
        if Instant::now() >= *lock(&self.ends_at) {
            return Err(Failure::Deposed("its lease in etcd has run out".into()));
        }
        Ok(())
    }

    /// Spares the next leader the wait.
    pub async fn give_up(mut self) {
        self.renewing.abort_all();
        let request = json!({ "ID": self.id.to_string() });
        let _ = self.etcd.client.call("lease/revoke", &request, RENEWAL_TIMEOUT).await;
    }
}

/// The gateway writes 64-bit numbers as text, and leaves out zeros.
fn number(value: &Value) -> u64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}
