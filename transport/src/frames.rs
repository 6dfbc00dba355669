//! Reads frames from a stream.

use std::io;

use bytes::{Buf, BytesMut};
use serde::de::DeserializeOwned;
use strew_protocol::{
    Invalid,
    frame::{GREETING_BYTES, agree, decode},
    invalid,
};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Reads the other side's greeting, and then its frames.
pub struct FrameReader<R> {
    stream: R,
    buffer: BytesMut,
    bytes_max: usize,
    version: Option<u16>,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub fn new(stream: R, bytes_max: usize) -> Self {
        Self { stream, buffer: BytesMut::new(), bytes_max, version: None }
    }

    /// The wire version that both sides have agreed on, once the greeting has been read. Until then, a side may send
    /// only what its oldest version has.
    pub fn version(&self) -> Option<u16> {
        self.version
    }

    /// Cancel-safe. Memory grows with the bytes that arrive, not with the length that they claim.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T, FrameError> {
        loop {
            if let Some(value) = self.buffered()? {
                return Ok(value);
            }
            self.fill().await?;
        }
    }

    /// Waits for the greeting alone. Cancel-safe.
    pub async fn greet(&mut self) -> Result<(), FrameError> {
        while !self.take_greeting()? {
            self.fill().await?;
        }
        Ok(())
    }

    /// Waits for a frame's first byte. Cancel-safe.
    pub async fn begin(&mut self) -> Result<(), FrameError> {
        if self.buffer.is_empty() { self.fill().await } else { Ok(()) }
    }

    /// Bytes that follow a frame and are not one.
    pub async fn raw(&mut self, len: usize) -> Result<bytes::Bytes, FrameError> {
        self.buffer.reserve(len);
        while self.buffer.len() < len {
            self.fill().await?;
        }
        Ok(self.buffer.split_to(len).freeze())
    }

    async fn fill(&mut self) -> Result<(), FrameError> {
        self.buffer.reserve(1024);
        if self.stream.read_buf(&mut self.buffer).await? == 0 { Err(FrameError::Closed) } else { Ok(()) }
    }

    fn take_greeting(&mut self) -> Result<bool, FrameError> {
        if let Some(greeting) = self.buffer.get(..GREETING_BYTES).filter(|_| self.version.is_none()) {
            self.version = Some(agree(greeting).map_err(FrameError::Incompatible)?);
            self.buffer.advance(GREETING_BYTES);
        }
        Ok(self.version.is_some())
    }

    /// The next frame, if it has already been read from the stream.
    pub fn buffered<T: DeserializeOwned>(&mut self) -> Result<Option<T>, FrameError> {
        if !self.take_greeting()? {
            return Ok(None);
        }
        let Some(prefix) = self.buffer.first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > self.bytes_max {
            invalid!("a frame of {len} bytes exceeds the limit of {}", self.bytes_max);
        }
        let Some(body) = self.buffer.get(4..4 + len) else { return Ok(None) };
        let value = decode(body)?;
        self.buffer.advance(4 + len);
        Ok(Some(value))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the connection was closed")]
    Closed,
    #[error("{}", root_cause(.0))]
    Io(#[from] io::Error),
    /// Trying again will not help.
    #[error(transparent)]
    Incompatible(Invalid),
    #[error(transparent)]
    Malformed(#[from] Invalid),
}

fn root_cause(error: &io::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(parts: &[&[u8]]) -> Result<u8, String> {
        let bytes = parts.concat();
        FrameReader::new(&bytes[..], 16).next().await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn frames_are_checked_before_they_are_trusted() {
        let hello = b"strw\x01\0\x01\0";
        assert_eq!(read(&[hello, b"\x01\0\0\0\x07"]).await, Ok(7));
        assert_eq!(read(&[b"strw\x01\0\x09\0", b"\x01\0\0\0\x07"]).await, Ok(7));
        let bad: [(&[&[u8]], &str); 6] = [
            (&[b"GET / HTTP/1.1"], "not strew"),
            (&[b"strw\x03\0\x04\0"], "this strew is older"),
            (&[b"strw\0\0\0\0"], "the other side is older"),
            (&[hello, b"\xff\xff\xff\xff"], "exceeds the limit"),
            (&[hello, b"\x02\0\0\0\x07\x07"], "bytes follow"),
            (&[hello, b"\x02\0\0\0\x07"], "closed"),
        ];
        for (parts, cause) in bad {
            assert!(read(parts).await.unwrap_err().contains(cause), "{cause}");
        }
    }
}
