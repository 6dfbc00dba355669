//! A TLS stream on rustls's unbuffered interface.
//!
//! Its buffered one reads 4 KiB at a time into a buffer that it resizes for each record, and took 20 to 30% more CPU.

use std::{
    future::poll_fn,
    io,
    ops::Range,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use rustls::{
    CommonState,
    client::UnbufferedClientConnection,
    server::UnbufferedServerConnection,
    unbuffered::{ConnectionState, UnbufferedStatus},
};
use tokio::{
    io::{AsyncRead, AsyncWriteExt, ReadBuf},
    net::TcpStream,
};

/// What one system call moves. More would not stay in the CPU's cache.
const BATCH_BYTES: usize = 128 << 10;
/// For the records' headers and tags, and for what has been put before a batch.
const SPARE_BYTES: usize = 20 << 10;

pub struct SecureStream {
    tcp: TcpStream,
    tls: Tls,
    incoming: Box<[u8]>,
    /// What has arrived, and rustls has not yet used.
    unread: Range<usize>,
    output: Output,
}

pub(super) enum Tls {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

/// What rustls has made.
struct Output {
    records: Box<[u8]>,
    records_len: usize,
    /// The rest of a record that did not fit the reader's room.
    plain: BytesMut,
}

#[derive(PartialEq)]
enum Step {
    Again,
    NeedsHandshake,
    /// All that has arrived has been read, and what was to be written has been encrypted.
    Idle,
}

impl SecureStream {
    pub(super) async fn handshake(tcp: TcpStream, tls: Tls) -> io::Result<Self> {
        let buffer = || vec![0; BATCH_BYTES + SPARE_BYTES].into();
        let output = Output { records: buffer(), records_len: 0, plain: BytesMut::new() };
        let mut stream = Self { tcp, tls, incoming: buffer(), unread: 0..0, output };
        loop {
            let step = stream.step(&mut ReadBuf::new(&mut []), &[])?;
            if step != Step::Again {
                stream.flush().await?;
                if !stream.state().is_handshaking() {
                    return Ok(stream);
                }
                poll_fn(|cx| stream.poll_fill(cx)).await?;
            }
        }
    }

    pub(super) fn state(&self) -> &CommonState {
        match &self.tls {
            Tls::Client(tls) => tls,
            Tls::Server(tls) => tls,
        }
    }

    /// A few bytes may wait for the next write, or for [`Self::flush`].
    pub async fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        for batch in bytes.chunks(BATCH_BYTES) {
            while self.step(&mut ReadBuf::new(&mut []), batch)? != Step::Idle {}
            if self.output.records_len > SPARE_BYTES / 2 {
                self.flush().await?;
            }
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        let len = std::mem::take(&mut self.output.records_len);
        self.tcp.write_all(&self.output.records[..len]).await
    }

    fn step(&mut self, room: &mut ReadBuf, to_write: &[u8]) -> io::Result<Step> {
        let incoming = &mut self.incoming[self.unread.clone()];
        let (used, step) = match &mut self.tls {
            Tls::Client(tls) => self.output.take(tls.process_tls_records(incoming), room, to_write),
            Tls::Server(tls) => self.output.take(tls.process_tls_records(incoming), room, to_write),
        }?;
        self.unread.start += used;
        Ok(step)
    }

    fn poll_fill(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        self.incoming.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let mut room = ReadBuf::new(&mut self.incoming[self.unread.end..]);
        ready!(Pin::new(&mut self.tcp).poll_read(cx, &mut room))?;
        self.unread.end += room.filled().len();
        Poll::Ready(if room.filled().is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) })
    }
}

impl Output {
    /// Does what rustls asks for. Returns how many of the incoming bytes are used up.
    fn take<Side>(
        &mut self,
        UnbufferedStatus { mut discard, state }: UnbufferedStatus<Side>,
        room: &mut ReadBuf,
        to_write: &[u8],
    ) -> io::Result<(usize, Step)> {
        let records = &mut self.records[self.records_len..];
        let mut step = Step::Again;
        match state.map_err(io::Error::other)? {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record() {
                    let record = record.map_err(io::Error::other)?;
                    let (fitting, rest) = record.payload.split_at(room.remaining().min(record.payload.len()));
                    room.put_slice(fitting);
                    self.plain.extend_from_slice(rest);
                    discard += record.discard;
                }
            }
            ConnectionState::EncodeTlsData(mut data) => {
                self.records_len += data.encode(records).map_err(io::Error::other)?;
            }
            ConnectionState::TransmitTlsData(data) => data.done(),
            ConnectionState::BlockedHandshake if to_write.is_empty() => step = Step::NeedsHandshake,
            ConnectionState::WriteTraffic(mut traffic) => {
                self.records_len += traffic.encrypt(to_write, records).map_err(io::Error::other)?;
                step = Step::Idle;
            }
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
        Ok((discard, step))
    }
}

impl AsyncRead for SecureStream {
    /// The stream has no end of its own, so any end is an error.
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, room: &mut ReadBuf) -> Poll<io::Result<()>> {
        let stream = self.get_mut();
        let room_before = room.remaining();
        let waiting = room_before.min(stream.output.plain.len());
        room.put_slice(&stream.output.plain[..waiting]);
        stream.output.plain.advance(waiting);
        while room.remaining() > 0 {
            if stream.step(room, &[])? != Step::Again {
                if room.remaining() < room_before {
                    break;
                }
                ready!(stream.poll_fill(cx))?;
            }
        }
        Poll::Ready(Ok(()))
    }
}
