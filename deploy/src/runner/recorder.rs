//! The keeper's thread that moves one stream of a program into its log.

use std::{
    io::{self, Read},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Instant,
};

use serde::{Deserialize, Serialize};
use strew_protocol::lock;

use super::log_writer::LogWriter;
use crate::messages::Stream;

/// Output that the disk has not taken. It is dropped, so that the program goes on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Gap {
    pub stream: Stream,
    /// The offset at which it ends.
    pub end: u64,
    pub cause: String,
}

pub struct Recorder {
    stream: Stream,
    progress: Arc<Mutex<Progress>>,
    /// It is disconnected when the input has ended.
    ended: mpsc::Receiver<()>,
}

#[derive(Default)]
struct Progress {
    /// The offset at which the write that is under way ends.
    writing_to: Option<u64>,
    last_gap: Option<Gap>,
}

impl Recorder {
    /// The first gap is passed to `on_gap` at once. [`Self::finish`] returns the last.
    pub fn start(input: impl Read + Send + 'static, stream: Stream, log: LogWriter, on_gap: fn(Gap)) -> Self {
        let progress = Arc::new(Mutex::default());
        let (ended_tx, ended) = mpsc::channel();
        let shared = progress.clone();
        thread::spawn(move || {
            record(input, stream, log, &shared, on_gap);
            drop(ended_tx);
        });
        Self { stream, progress, ended }
    }

    /// Waits for the end of the input, but not beyond `deadline`: the disk may hang, or a process outside the
    /// program's tree may have been handed the pipe.
    pub fn finish(self, deadline: Instant) -> Option<Gap> {
        let _ = self.ended.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        let progress = lock(&self.progress);
        match progress.writing_to {
            Some(end) => Some(Gap { stream: self.stream, end, cause: "the disk is too slow".into() }),
            None => progress.last_gap.clone(),
        }
    }
}

fn record(
    mut input: impl Read,
    stream: Stream,
    mut log: LogWriter,
    progress: &Mutex<Progress>,
    on_gap: fn(Gap),
) {
    let mut buffer = vec![0; 64 << 10];
    let mut end = 0;
    log.create();
    loop {
        let count = match input.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => return,
            Ok(count) => count,
        };
        end += count as u64;
        lock(progress).writing_to = Some(end);
        if let Err(error) = log.write(&buffer[..count]) {
            let gap = Gap { stream, end, cause: error.to_string() };
            let is_first = lock(progress).last_gap.replace(gap.clone()).is_none();
            if is_first {
                on_gap(gap);
            }
        }
        lock(progress).writing_to = None;
    }
}
