//! Backups on their way to commands. Each asks for one part after another, so that none piles up in a session.

use std::{collections::BTreeMap, sync::Arc};

use strew_protocol::control::Order;

use crate::SessionId;

const PART_BYTES: usize = 8 << 20;
/// Each is held in memory.
const BACKUPS_MAX: usize = 4;

/// `None` stands for a backup that has yet to be taken.
#[derive(Default)]
pub struct Backups(BTreeMap<SessionId, Option<Arc<Vec<u8>>>>);

impl Backups {
    /// `None` means that [`Self::supply`] gives the answer.
    pub fn handle_request(&mut self, session: SessionId, offset: u64) -> Option<Order> {
        match self.0.get(&session) {
            Some(Some(bytes)) if offset > 0 => Some(part(bytes, offset)),
            _ if offset > 0 => Some(Order::Refused("no backup has been taken on this connection".into())),
            None if self.0.len() >= BACKUPS_MAX => Some(Order::Refused(format!(
                "{BACKUPS_MAX} backups are being taken already; try again later"
            ))),
            _ => {
                self.0.insert(session, None);
                None
            }
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.0.values().any(Option::is_none)
    }

    /// Returns the first part for each session that has waited.
    pub fn supply(&mut self, bytes: Vec<u8>) -> Vec<(SessionId, Order)> {
        let bytes = Arc::new(bytes);
        let waiting = self.0.iter_mut().filter(|(_, backup)| backup.is_none());
        waiting.map(|(&session, backup)| (session, part(backup.insert(bytes.clone()), 0))).collect()
    }

    pub fn remove(&mut self, session: SessionId) {
        self.0.remove(&session);
    }
}

fn part(bytes: &[u8], offset: u64) -> Order {
    let rest = usize::try_from(offset).ok().and_then(|offset| bytes.get(offset..)).unwrap_or_default();
    Order::Backup { size: bytes.len() as u64, bytes: rest[..rest.len().min(PART_BYTES)].into() }
}
