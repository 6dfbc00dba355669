//! Puts a link's blocks on its lanes, and takes them off.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use strew_protocol::{
    link::{BlockHeader, REQUESTS_MAX},
    spec::Block,
};
use strew_transport::{
    endpoint::SecureStream,
    quic::{RecvStream, SendStream},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::mpsc,
    task::JoinHandle,
};
use tracing::warn;

use super::{catch_panic, link::LinkIo, write_back_if_due};
use crate::{
    content::{Arrival, Input, ReadError, Upload},
    transfer::Event,
};

/// Reading and compressing start when the upload is decided, and not when its turn comes.
pub enum Loading {
    Done(Upload),
    Working(JoinHandle<Result<Upload, ReadError>>),
}

/// What a block arrives on.
pub trait BlockStream: AsyncRead + Unpin {
    /// Reads the block's last bytes.
    async fn read_last(&mut self, room: &mut [u8]) -> io::Result<()>;
}

impl BlockStream for RecvStream {
    async fn read_last(&mut self, room: &mut [u8]) -> io::Result<()> {
        self.read_rest(room).await
    }
}

impl BlockStream for SecureStream {
    async fn read_last(&mut self, room: &mut [u8]) -> io::Result<()> {
        self.read_exact(room).await.map(drop)
    }
}

impl LinkIo {
    /// Returns only when the link is broken.
    pub async fn upload(&self, mut uploads: mpsc::Receiver<(Block, Loading)>) -> Option<()> {
        let mut sent = SentStreams::default();
        loop {
            let (block, loading) = uploads.recv().await?;
            let upload = match loading {
                Loading::Done(upload) => Ok(upload),
                Loading::Working(task) => task.await.ok()?,
            };
            let Upload { bytes, is_encoded, has_blanks } = match upload {
                Ok(upload) if !upload.has_blanks || self.has_version_2.load(Relaxed) => upload,
                Ok(_) | Err(ReadError::Gone) => {
                    self.send_event(Event::Withdrawn(self.id, block)).await;
                    continue;
                }
                // The leecher finds another source, or comes back.
                Err(ReadError::Io(error)) => {
                    warn!("cannot serve broadcast {}: {error}", self.content.spec.broadcast);
                    return None;
                }
            };
            if has_blanks {
                let _ = self.inputs.send(Input::ServedInPart).await;
            }
            let compressed_bytes = if is_encoded { bytes.len() as u32 } else { 0 };
            let header = BlockHeader { link: 0, block, compressed_bytes };
            self.content.sent_bytes.fetch_add(bytes.len() as u64, Relaxed);
            self.meter.sent.inc_by(bytes.len() as u64);
            self.lanes.count_block();
            if self.lanes.has_tcp.load(Relaxed) {
                self.lanes.queue_for_tcp(header, bytes).await;
            } else {
                self.send_over_quic(header, bytes, &mut sent).await?;
            }
        }
    }

    async fn send_over_quic(&self, header: BlockHeader, bytes: Bytes, sent: &mut SentStreams) -> Option<()> {
        let lane = self.lanes.emptiest()?;
        let mut header = Bytes::from(BlockHeader { link: lane.stream_id, ..header }.to_bytes());
        let stream = sent.add(lane.connection.open_uni().await.ok()?);
        let mut bytes = lane.count_until_acknowledged(bytes);
        // A small send should not wait behind a large one on the same connection.
        let size = self.content.spec.plan.size;
        stream.set_priority(-(size.unwrap_or(u64::MAX).max(1).ilog2() as i32 / 4));
        while !(bytes.is_empty() && header.is_empty()) {
            let part = bytes.split_to(self.limits.upload.part_bytes().min(bytes.len()));
            self.limits.upload.pass(part.len()).await;
            // The leecher stops a stream only when it has closed the link, which its messages show.
            let _ = stream.write_chunks(&mut [std::mem::take(&mut header), part]).await;
        }
        stream.finish();
        Some(())
    }

    /// Reads one block, has it verified and stored, and returns its length on the wire. An error leaves the link useless.
    pub async fn receive(
        self: &Arc<Self>,
        BlockHeader { block, compressed_bytes, .. }: BlockHeader,
        stream: &mut impl BlockStream,
    ) -> io::Result<usize> {
        let asked = self.settle_request(block);
        let answer_bytes = asked.as_ref().and_then(|request| self.content.answer_bytes(block, &request.form));
        let Some((request, answer_bytes)) =
            asked.zip(answer_bytes.filter(|&len| compressed_bytes as usize <= len))
        else {
            self.meter.rejected.inc();
            self.send_event(Event::Corrupt(self.id)).await;
            return Err(io::Error::other("a block has come that was not asked for"));
        };
        let mut buffer = self.content.pool.take();
        let len = if compressed_bytes > 0 { compressed_bytes as usize } else { answer_bytes };
        // An upload that is cut off looks like a short stream, and is no sign of bad bytes.
        stream.read_last(&mut buffer.as_mut()[..len]).await?;
        // The next request waits for this block, and so for the limit. Blocks pass whole, one after another: in parts
        // they would all end at once, and the requests would come in bursts.
        self.limits.download.pass(len).await;
        self.content.fetched_bytes.fetch_add(len as u64, Relaxed);
        self.meter.received.inc_by(len as u64);
        if self.content.is_arriving_object() {
            self.meter.objects_from_peers.inc_by(len as u64);
        }
        self.lanes.count_block();
        let arrival = Arrival {
            link: self.id,
            block,
            request,
            bytes: buffer.freeze(len),
            is_encoded: compressed_bytes > 0,
        };
        let io = self.clone();
        self.disk.spawn_blocking(move || {
            let input = catch_panic(|| io.content.receive(arrival)).unwrap_or_else(Input::DiskFailed);
            if let Input::Event(Event::Corrupt(_)) = input {
                io.meter.rejected.inc();
            }
            let _ = io.inputs.blocking_send(input);
            write_back_if_due(&io.disk, &io.content);
        });
        Ok(len)
    }
}

/// The streams of a link's last blocks. They are reset when it closes, or QUIC would go on sending what nobody reads,
/// and on a weak uplink the node's own requests would wait behind that.
#[derive(Default)]
struct SentStreams(VecDeque<SendStream>);

impl SentStreams {
    fn add(&mut self, stream: SendStream) -> &mut SendStream {
        if self.0.len() == REQUESTS_MAX {
            self.0.pop_front();
        }
        self.0.push_back(stream);
        self.0.back_mut().expect("it has just been added")
    }
}

impl Drop for SentStreams {
    fn drop(&mut self) {
        for stream in &mut self.0 {
            stream.reset();
        }
    }
}
