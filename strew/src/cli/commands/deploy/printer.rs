//! Prints from a thread of its own, so that output which nobody reads holds up no time-out and no Ctrl-C.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    sync::mpsc,
    thread,
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, poll};
use strew_deploy::messages::Stream;
use tokio::sync::watch;

/// How long a command that has been told to stop waits for the reader of its output.
pub const READER_TIMEOUT: Duration = Duration::from_secs(2);

/// Keeps the order of what it is given, across both streams. The caller bounds the queue, by awaiting
/// [`Self::flush`] between batches.
pub struct Printer {
    queue: mpsc::Sender<(Stream, Vec<u8>)>,
    queued: u64,
    progress: watch::Receiver<Progress>,
}

/// Why a stream takes no more.
#[derive(Clone)]
pub enum Failure {
    /// Its reader has left, as `head` does.
    Closed,
    Error(String),
}

#[derive(Default)]
struct Progress {
    handled: u64,
    failures: [Option<Failure>; 2],
}

impl Printer {
    pub fn new() -> Self {
        let (queue, texts) = mpsc::channel::<(Stream, Vec<u8>)>();
        let (progress_tx, progress) = watch::channel(Progress::default());
        thread::spawn(move || {
            for (stream, bytes) in texts {
                let earlier = progress_tx.borrow().failures[stream as usize].clone();
                let failure = earlier.or_else(|| write(stream, &bytes).err().map(Failure::from));
                progress_tx.send_modify(|progress| {
                    progress.handled += 1;
                    progress.failures[stream as usize] = failure;
                });
            }
        });
        Self { queue, queued: 0, progress }
    }

    /// What is for a stream that has failed is dropped.
    pub fn print(&mut self, stream: Stream, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.queued += 1;
            self.queue.send((stream, bytes)).expect("the thread lasts as long as the queue");
        }
    }

    pub fn line(&mut self, stream: Stream, text: &str) {
        self.print(stream, format!("{text}\n").into());
    }

    pub fn note(&mut self, text: &str) {
        self.line(Stream::Stderr, text);
    }

    pub fn failure(&self, stream: Stream) -> Option<Failure> {
        self.progress.borrow().failures[stream as usize].clone()
    }

    pub fn is_flushed(&self) -> bool {
        self.progress.borrow().handled == self.queued
    }

    /// Waits until all is written, or has failed. Cancel-safe.
    pub async fn flush(&mut self) {
        let _ = self.progress.wait_for(|progress| progress.handled == self.queued).await;
    }

    /// Gives up [`READER_TIMEOUT`] after `stop`. Returns whether it has flushed.
    pub async fn flush_until(&mut self, stop: impl Future) -> bool {
        let expiry = async {
            stop.await;
            tokio::time::sleep(READER_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            () = self.flush() => true,
            () = expiry => false,
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe { Self::Closed } else { Self::Error(error.to_string()) }
    }
}

fn write(stream: Stream, mut bytes: &[u8]) -> io::Result<()> {
    // The standard library's handles would be locked for as long as the write blocks.
    let mut file = File::from(match stream {
        Stream::Stdout => io::stdout().as_fd().try_clone_to_owned()?,
        Stream::Stderr => io::stderr().as_fd().try_clone_to_owned()?,
    });
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => bytes = &bytes[count..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // Another process that shares the pipe or the terminal may have made it non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
