//! The two halves of a stream.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use quinn_proto::{ConnectionError, FinishError, ReadError, StreamId, WriteError};
use strew_protocol::lock;
use tokio::io::{AsyncRead, ReadBuf};

use super::Connection;

/// Pieces that arrive out of order must have this size on average, since QUIC keeps a list of the gaps between them.
const PIECE_BYTES_MIN: usize = 256;

/// Dropping it finishes the stream, so one that is given up must be reset.
pub struct SendStream {
    connection: Connection,
    id: StreamId,
}

/// Dropping it before its end tells the other side to stop.
pub struct RecvStream {
    connection: Connection,
    id: StreamId,
    read_bytes: u64,
    /// quinn-proto loses track of a stream that is read in order after it was not.
    is_ordered: bool,
    has_ended: bool,
}

impl SendStream {
    pub(super) fn new(connection: Connection, id: StreamId) -> Self {
        Self { connection, id }
    }

    pub fn id(&self) -> u64 {
        self.id.into()
    }

    /// The highest goes first.
    pub fn set_priority(&self, priority: i32) {
        let _ = lock(&self.connection.shared().state).quic.send_stream(self.id).set_priority(priority);
    }

    /// Cancel-safe. Returns how many bytes it has taken.
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_write(cx, |stream| stream.write(bytes))).await
    }

    pub async fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes).await?..];
        }
        Ok(())
    }

    /// The chunks are not copied, but held until they are acknowledged.
    pub async fn write_chunks(&mut self, mut chunks: &mut [Bytes]) -> io::Result<()> {
        while chunks.iter().any(|chunk| !chunk.is_empty()) {
            let written = poll_fn(|cx| self.poll_write(cx, |stream| stream.write_chunks(chunks))).await?;
            chunks = &mut chunks[written.chunks..];
        }
        Ok(())
    }

    fn poll_write<T>(
        &self,
        cx: &mut Context,
        write: impl FnOnce(&mut quinn_proto::SendStream) -> Result<T, WriteError>,
    ) -> Poll<io::Result<T>> {
        let mut state = self.connection.shared().change();
        if let Some(error) = &state.error {
            return Poll::Ready(Err(lost(error)));
        }
        match write(&mut state.quic.send_stream(self.id)) {
            Err(WriteError::Blocked) => {
                state.writers.insert(self.id, cx.waker().clone());
                Poll::Pending
            }
            written => Poll::Ready(written.map_err(io::Error::other)),
        }
    }

    pub fn finish(&mut self) {
        let mut state = self.connection.shared().change();
        state.writers.remove(&self.id);
        let mut stream = state.quic.send_stream(self.id);
        // A stream that the other side has stopped is forgotten only once it is reset.
        if let Err(FinishError::Stopped(code)) = stream.finish() {
            let _ = stream.reset(code);
        }
    }

    /// Sends no more of it. It makes no difference to a stream that has arrived whole.
    pub fn reset(&mut self) {
        let _ = self.connection.shared().change().quic.send_stream(self.id).reset(0u8.into());
    }
}

impl Drop for SendStream {
    fn drop(&mut self) {
        self.finish();
    }
}

impl RecvStream {
    pub(super) fn new(connection: Connection, id: StreamId) -> Self {
        Self { connection, id, read_bytes: 0, is_ordered: true, has_ended: false }
    }

    /// Fills `room` with the stream's last bytes. Those behind a lost packet go to their place at once, and do not
    /// take memory twice while they wait for it. Only the stream's end can be read afterwards.
    pub async fn read_rest(&mut self, room: &mut [u8]) -> io::Result<()> {
        let start = self.read_bytes;
        let mut missing_bytes = room.len();
        let mut pieces_left = room.len() / PIECE_BYTES_MIN + PIECE_BYTES_MIN;
        let mut has_waited = false;
        poll_fn(|cx| {
            let shared = self.connection.shared();
            let state = &mut *lock(&shared.state);
            while missing_bytes > 0 {
                let missing_before = missing_bytes;
                let mut stream = state.quic.recv_stream(self.id);
                let mut chunks = stream.read(self.is_ordered).map_err(io::Error::other)?;
                let last = loop {
                    let chunk = match chunks.next(usize::MAX) {
                        Ok(Some(chunk)) => chunk,
                        other => break other,
                    };
                    let place = chunk.offset.checked_sub(start).and_then(|at| room.get_mut(at as usize..));
                    let place = place.and_then(|place| place.get_mut(..chunk.bytes.len()));
                    let (Some(place), 1..) = (place, pieces_left) else {
                        return Poll::Ready(Err(io::Error::other("a stream is too long, or in tiny pieces")));
                    };
                    place.copy_from_slice(&chunk.bytes);
                    missing_bytes = missing_bytes.saturating_sub(place.len());
                    pieces_left -= usize::from(!self.is_ordered);
                };
                if chunks.finalize().should_transmit() {
                    shared.has_work.notify_one();
                }
                self.has_ended = last.is_ok();
                match (last, &state.error) {
                    _ if missing_bytes == 0 => {}
                    (Ok(_), _) => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
                    (Err(reset @ ReadError::Reset(_)), _) => {
                        return Poll::Ready(Err(io::Error::other(reset)));
                    }
                    (Err(ReadError::Blocked), Some(error)) => return Poll::Ready(Err(lost(error))),
                    // Bytes have come, but not the next ones. Reading in any order costs more, so it starts only now.
                    _ if self.is_ordered && has_waited && missing_bytes == missing_before => {
                        self.is_ordered = false
                    }
                    _ => {
                        has_waited = true;
                        state.readers.insert(self.id, cx.waker().clone());
                        return Poll::Pending;
                    }
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }
}

impl AsyncRead for RecvStream {
    /// What has arrived can be read even after the connection has ended.
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, room: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { connection, id, read_bytes, is_ordered, has_ended } = self.get_mut();
        if *has_ended || room.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        let state = &mut *lock(&connection.shared().state);
        let mut stream = state.quic.recv_stream(*id);
        let mut chunks = stream.read(*is_ordered).map_err(io::Error::other)?;
        let room_before = room.remaining();
        let mut error = None;
        while room.remaining() > 0 && !*has_ended && error.is_none() {
            match chunks.next(room.remaining()) {
                Ok(Some(chunk)) => room.put_slice(&chunk.bytes),
                Ok(None) => *has_ended = true,
                Err(why) => error = Some(why),
            }
        }
        *read_bytes += (room_before - room.remaining()) as u64;
        if chunks.finalize().should_transmit() {
            connection.shared().has_work.notify_one();
        }
        Poll::Ready(match (error, &state.error) {
            (None, _) => Ok(()),
            (Some(reset @ ReadError::Reset(_)), _) => Err(io::Error::other(reset)),
            (Some(ReadError::Blocked), _) if room.remaining() < room_before => Ok(()),
            (Some(ReadError::Blocked), Some(error)) => Err(lost(error)),
            (Some(ReadError::Blocked), None) => {
                state.readers.insert(*id, cx.waker().clone());
                return Poll::Pending;
            }
        })
    }
}

impl Drop for RecvStream {
    fn drop(&mut self) {
        if !self.has_ended {
            let mut state = self.connection.shared().change();
            state.readers.remove(&self.id);
            let _ = state.quic.recv_stream(self.id).stop(0u8.into());
        }
    }
}

fn lost(error: &ConnectionError) -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, error.clone())
}
