//! How records lie in etcd: each under its key, and a large one cut up into chunks.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use serde_json::{Value, json};
use strew_protocol::signing;

use super::{Failure, Lease};
use crate::database::{Entry, Update};

/// By default, etcd takes 128 operations and 1.5 MiB in one request.
const OPERATIONS_MAX: usize = 100;
const CHUNK_BYTES: usize = 512 << 10;
/// Before 3.4.17, etcd's gateway fails a reply of more than 4 MiB. Pages aim for half of that.
const PAGE_BYTES: usize = 2 << 20;
const PAGE_KEYS_MAX: usize = 500;

/// Starts a record's value in etcd.
const WHOLE: u8 = 0;
const CUT_UP: u8 = 1;

pub struct Records {
    pub lease: Lease,
    /// The records that are cut up, each with the tag of its chunks.
    large: BTreeMap<Vec<u8>, u64>,
}

impl Records {
    pub fn new(lease: Lease) -> Self {
        Self { lease, large: BTreeMap::new() }
    }

    pub async fn read(&mut self) -> Result<Vec<Entry>, Failure> {
        let mut chunks = self.list("chunks").await?;
        let mut entries = Vec::new();
        self.large.clear();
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
        // A commit has failed between a record's chunks and the record.
        if self.lease.is_settled {
            for (key, _) in chunks {
                let delete = json!({ "request_delete_range": { "key": self.key("chunks/", &key) } });
                self.lease.write(vec![delete]).await?;
            }
        }
        Ok(entries)
    }

    /// etcd limits a page only by its number of keys. That follows from the sizes in the page before, and
    /// shrinks with each failure.
    async fn list(&self, kind: &str) -> Result<Vec<Entry>, Failure> {
        let name_start = self.lease.etcd.prefix.len() + kind.len() + 1;
        // In ASCII, 0 follows the slash.
        let end = self.key(kind, b"0");
        let mut entries = Vec::<Entry>::new();
        let mut page_keys = PAGE_BYTES / CHUNK_BYTES;
        loop {
            let after = entries.last().map(|(key, _)| [&key[..], &[0]].concat()).unwrap_or_default();
            let first = self.key(&format!("{kind}/"), &after);
            let request = |failures| {
                let limit = (page_keys / 4_usize.saturating_pow(failures)).max(1);
                json!({ "key": first, "range_end": end, "limit": limit })
            };
            let page = self.lease.call_until_answered("kv/range", request).await?;
            let mut pair_bytes_max = 1;
            for pair in page["kvs"].as_array().into_iter().flatten() {
                let key = decode(&pair["key"]);
                let value = decode(&pair["value"]);
                pair_bytes_max = pair_bytes_max.max(key.len() + value.len());
                entries.push((key.get(name_start..).unwrap_or_default().into(), value));
            }
            if page["more"] != true {
                return Ok(entries);
            }
            page_keys = (PAGE_BYTES / pair_bytes_max).min(PAGE_KEYS_MAX);
        }
    }

    /// A failure leaves some first part of the updates. Call [`Self::read`] before the next commit then.
    pub async fn commit(&mut self, updates: Vec<Update>) -> Result<(), Failure> {
        let mut operations = Vec::new();
        let mut keys = BTreeSet::new();
        let mut bytes = 0;
        for (key, value) in updates {
            // etcd refuses a transaction that writes one key twice.
            if operations.len() >= OPERATIONS_MAX || bytes > CHUNK_BYTES || keys.contains(&key) {
                self.lease.write(mem::take(&mut operations)).await?;
                keys.clear();
                bytes = 0;
            }
            if let Some(tag) = self.large.remove(&key) {
                let [first, end] = [tag, tag + 1].map(|tag| self.key("chunks/", &tag.to_be_bytes()));
                operations.push(json!({ "request_delete_range": { "key": first, "range_end": end } }));
            }
            let name = self.key("records/", &key);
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
            self.lease.write(operations).await?;
        }
        self.lease.check()
    }

    /// Returns what stands for the value.
    async fn stage(&mut self, key: &[u8], value: &[u8]) -> Result<Vec<u8>, Failure> {
        if value.len() <= CHUNK_BYTES {
            return Ok([&[WHOLE], value].concat());
        }
        let tag = u64::from_le_bytes(signing::random()) >> 1;
        for (index, chunk) in (0_u64..).zip(value.chunks(CHUNK_BYTES)) {
            let name = self.key("chunks/", &[tag.to_be_bytes(), index.to_be_bytes()].concat());
            let put = json!({ "request_put": { "key": name, "value": BASE64.encode(chunk) } });
            self.lease.write(vec![put]).await?;
        }
        self.large.insert(key.into(), tag);
        Ok([&[CUT_UP][..], &tag.to_be_bytes()].concat())
    }

    fn key(&self, kind: &str, rest: &[u8]) -> String {
        self.lease.etcd.key(kind, rest)
    }
}

fn decode(text: &Value) -> Vec<u8> {
    BASE64.decode(text.as_str().unwrap_or("")).unwrap_or_default()
}
