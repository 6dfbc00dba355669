//! A small map that forgets, for what tasks share about the objects that the tracker relays.

use std::{
    collections::BTreeMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use strew_protocol::lock;

/// Signed URLs and tokens last at least a minute.
const LIFETIME: Duration = Duration::from_secs(30);
/// Beyond this many, new values are used and not kept.
const VALUES_MAX: usize = 1024;

pub struct Recent<K, V>(Mutex<BTreeMap<K, (V, Instant)>>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord, V: Clone> Recent<K, V> {
    pub fn get(&self, key: &K) -> Option<V> {
        lock(&self.0).get(key).filter(|(_, since)| since.elapsed() < LIFETIME).map(|(value, _)| value.clone())
    }

    pub fn get_or_insert(&self, key: K, make: impl FnOnce() -> V) -> V {
        let mut values = lock(&self.0);
        values.retain(|_, (_, since)| since.elapsed() < LIFETIME);
        if values.len() >= VALUES_MAX && !values.contains_key(&key) {
            return make();
        }
        values.entry(key).or_insert_with(|| (make(), Instant::now())).0.clone()
    }

    pub fn remove(&self, key: &K) {
        lock(&self.0).remove(key);
    }
}
