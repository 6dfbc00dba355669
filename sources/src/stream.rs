//! Lets the sender's threads read a source's downloads, which run on threads of their own.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use strew_protocol::{Invalid, threads};
use tokio::runtime::{self, Runtime};

use super::downloads::{Downloads, Pace, Waiting};

/// More would only wait for the source.
const THREADS_MAX: usize = 16;

/// Decrypting and hashing a source must not hold up the threads that drive QUIC.
pub struct Threads(Option<Runtime>);

/// Reading blocks, and starts the downloads.
pub struct Stream {
    downloads: Downloads,
    pace: Pace,
    chunk: Bytes,
    threads: Threads,
}

impl Threads {
    pub fn start() -> Result<Self, Invalid> {
        let mut builder = runtime::Builder::new_multi_thread();
        builder.worker_threads(threads::for_hashing().min(THREADS_MAX)).thread_name("download").enable_all();
        let runtime = builder.build().map_err(|error| Invalid(format!("cannot start threads: {error}")))?;
        Ok(Self(Some(runtime)))
    }

    pub fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl Stream {
    pub fn new(waiting: Waiting, threads: Threads) -> Self {
        let pace = Pace::default();
        Self { downloads: Downloads::new(waiting, pace.clone()), pace, chunk: Bytes::new(), threads }
    }
}

impl Read for Stream {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty()
            && let Some(chunk) =
                self.threads.runtime().block_on(self.downloads.next()).map_err(io::Error::other)?
        {
            self.pace.count_read(chunk.len());
            self.chunk = chunk;
        }
        let count = room.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut room[..count]);
        Ok(count)
    }
}
