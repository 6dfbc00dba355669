//! Decides when a client gets which bytes of an object.
//!
//! A client that checks only the length takes a response for good once it is complete. So the last bytes stay behind
//! until the object's digest has been found right. They also keep the client waiting: when nothing else comes, it gets
//! one of them now and then, and so its time-out for silence never ends.

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use strew_peer::daemon::Objects;
use tokio::{sync::mpsc, task::JoinSet, time};

use super::{
    doubts::{Doubt, Doubts},
    download::Source,
    reader::{self, Piece},
};
use crate::messages::LEAD_BYTES_MAX;

/// A client of the Hub gives up after 10 s of silence.
const TRICKLE_INTERVAL: Duration = Duration::from_secs(2);
/// At that pace, this lasts for two hours.
const RESERVE_BYTES: usize = 4096;
/// Of a reserve as short as this, a byte goes only in one of this many intervals.
const SCARCE_BYTES: usize = 256;
const SCARCE_INTERVALS: u32 = 4;
/// So small an object is not worth streaming, and a client gets a proper error if it is wrong.
const SMALL_BYTES: u64 = 256 << 10;
/// If the range's first bytes have not come after this many intervals, as when it lies far ahead, the tracker is asked.
const LEAD_INTERVALS: u32 = 2;

pub struct Release {
    source: Source,
    range: Range<u64>,
    objects: Objects,
    doubts: Arc<Doubts>,
    pieces: mpsc::Receiver<Piece>,
    ready: VecDeque<Bytes>,
    reserve: Bytes,
    has_begun: bool,
    silent_intervals: u32,
    /// Brings the range's first bytes from the tracker, to stand in for the reserve until the pieces begin.
    lead: JoinSet<Result<Bytes, String>>,
    /// What the client has had of those. The pieces must begin with the same.
    sent_lead: Vec<u8>,
    /// While the client has bytes that are not verified.
    doubt: Option<Doubt>,
}

impl Release {
    /// The range must not be empty.
    pub fn start(objects: Objects, doubts: Arc<Doubts>, source: Source, range: Range<u64>) -> Self {
        Self {
            pieces: reader::start(objects.clone(), source.clone(), range.clone()),
            source,
            range,
            objects,
            doubts,
            ready: VecDeque::new(),
            reserve: Bytes::new(),
            has_begun: false,
            silent_intervals: 0,
            lead: JoinSet::new(),
            sent_lead: Vec::new(),
            doubt: None,
        }
    }

    /// Returns once there are bytes to send, or none are left.
    pub async fn ready(&mut self) -> Result<(), String> {
        let mut silence = std::pin::pin!(time::sleep(TRICKLE_INTERVAL));
        while self.ready.is_empty() {
            tokio::select! {
                piece = self.pieces.recv() => match piece {
                    Some(piece) => self.handle_piece(piece).await?,
                    None if self.reserve.is_empty() && self.has_begun => return Ok(()),
                    None => return Err("the peer is stopping".into()),
                },
                Some(Ok(Ok(lead))) = self.lead.join_next() => {
                    self.reserve = lead;
                    self.trickle().await;
                }
                () = &mut silence => {
                    silence.set(time::sleep(TRICKLE_INTERVAL));
                    self.trickle().await;
                }
            }
        }
        Ok(())
    }

    /// Whether the beginning that the client has from an earlier response fits these bytes.
    pub fn may_resume(&self) -> bool {
        self.doubts.may_resume(&self.source.object.key.digest, self.doubt.as_ref())
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, String> {
        self.ready().await?;
        Ok(self
            .ready
            .pop_front()
            .inspect(|bytes| self.objects.meters.mirror_served_bytes.inc_by(bytes.len() as u64)))
    }

    async fn handle_piece(&mut self, piece: Piece) -> Result<(), String> {
        let (mut bytes, unverified) = match piece {
            Piece::Verified(bytes) => (bytes, None),
            Piece::Unverified(bytes, arrival) => (bytes, Some(arrival)),
            Piece::Failed(why) => return Err(why),
        };
        if !std::mem::replace(&mut self.has_begun, true) {
            self.lead = JoinSet::new();
            self.reserve.clear();
        }
        let repeated = self.sent_lead.len().min(bytes.len());
        if !self.sent_lead.drain(..repeated).eq(bytes.split_to(repeated)) {
            return Err("the upstream has given two different beginnings".into());
        }
        if !self.sent_lead.is_empty() {
            return Ok(());
        }
        let Some(arrival) = unverified else {
            let reserve = std::mem::take(&mut self.reserve);
            self.ready.extend([reserve, bytes].into_iter().filter(|bytes| !bytes.is_empty()));
            self.doubt.take().into_iter().for_each(Doubt::clear);
            return Ok(());
        };
        let size = self.source.object.key.size;
        let reserve_bytes = if size <= SMALL_BYTES { size as usize } else { RESERVE_BYTES };
        if bytes.len() < reserve_bytes {
            bytes = [&std::mem::take(&mut self.reserve)[..], &bytes].concat().into();
        }
        let reserve = bytes.split_off(bytes.len().saturating_sub(reserve_bytes));
        let released = [std::mem::replace(&mut self.reserve, reserve), bytes];
        for bytes in released.into_iter().filter(|bytes| !bytes.is_empty()) {
            self.release_unverified(bytes).await;
        }
        if let Some(doubt) = &self.doubt {
            doubt.follow(arrival);
        }
        Ok(())
    }

    async fn trickle(&mut self) {
        self.silent_intervals += 1;
        let is_due = self.reserve.len() > SCARCE_BYTES || self.silent_intervals % SCARCE_INTERVALS == 1;
        if self.reserve.len() > 1 && is_due {
            let byte = self.reserve.get_u8();
            if !self.has_begun {
                self.sent_lead.push(byte);
            }
            self.release_unverified(vec![byte].into()).await;
        } else if !self.has_begun && self.silent_intervals == LEAD_INTERVALS {
            let source = self.source.clone();
            let lead = self.range.start..self.range.end.min(self.range.start + LEAD_BYTES_MAX);
            self.lead.spawn(async move { source.relay(lead).await });
        }
    }

    async fn release_unverified(&mut self, bytes: Bytes) {
        if self.doubt.is_none() {
            self.doubt = Some(self.doubts.raise(&self.source.object.key.digest).await);
        }
        self.ready.push_back(bytes);
    }
}
