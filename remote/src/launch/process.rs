//! One ssh or srun.

use std::{
    collections::VecDeque,
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use strew_protocol::{lock, printable};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::mpsc,
    time::timeout,
};

use super::script::{self, Greeting};
use crate::messages::MARK;

pub const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
pub const LINE_BYTES_MAX: usize = 64 << 10;
const ERROR_LINES_KEPT: usize = 4;
/// srun writes a line for each node that fails.
const ERROR_LINES_QUEUED: usize = 8192;
/// A shared ssh connection may keep standard error open after the process has ended.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(500);

/// It is killed when this is dropped.
pub struct Process {
    pub child: Child,
    pub input: ChildStdin,
    pub output: Output,
    pub errors: Errors,
}

pub struct Output {
    pub reader: BufReader<ChildStdout>,
    line: Vec<u8>,
}

pub struct Errors {
    pub lines: mpsc::Receiver<String>,
    last: Arc<Mutex<VecDeque<String>>>,
}

impl Process {
    pub fn spawn(mut command: Command) -> Result<Self> {
        // Ctrl-C is for us alone, so that we can see the hosts clean up.
        command.process_group(0).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let program = command.as_std().get_program().to_owned();
        let mut child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        let (lines_tx, lines_rx) = mpsc::channel(ERROR_LINES_QUEUED);
        let errors = Errors { lines: lines_rx, last: Arc::default() };
        let last = errors.last.clone();
        let mut stderr = BufReader::new(child.stderr.take().expect("it is piped"));
        tokio::spawn(async move {
            while let Some(line) = read_line(&mut stderr, &mut Vec::new()).await {
                let line = printable(String::from_utf8_lossy(&line));
                let last = &mut *lock(&last);
                last.push_back(line.clone());
                last.drain(..last.len().saturating_sub(ERROR_LINES_KEPT));
                let _ = lines_tx.try_send(line);
            }
        });
        Ok(Self {
            input: child.stdin.take().expect("it is piped"),
            output: Output {
                reader: BufReader::new(child.stdout.take().expect("it is piped")),
                line: Vec::new(),
            },
            errors,
            child,
        })
    }

    /// If it fails, the next read says why.
    pub async fn write(&mut self, bytes: &[u8]) {
        let _ = self.input.write_all(bytes).await;
    }

    /// What the script says next, where it runs on one host.
    pub async fn greeting(&mut self) -> Result<Greeting> {
        while let Some(line) = self.output.line().await {
            if let Some((_, text)) = String::from_utf8_lossy(&line).split_once(MARK) {
                return Ok(Greeting::parse(text).1);
            }
        }
        Err(anyhow!(self.errors.last_words().await))
    }

    /// Ships the binary if that greeting asks for it.
    pub async fn until_ready(mut self, mut greeting: Greeting) -> Result<Self> {
        if greeting == Greeting::Missing {
            self.write(script::parcel().await?).await;
            greeting = self.greeting().await?;
        }
        greeting.require_ready().map(|()| self)
    }
}

impl Output {
    /// Cancel-safe.
    pub async fn line(&mut self) -> Option<Vec<u8>> {
        read_line(&mut self.reader, &mut self.line).await
    }
}

impl Errors {
    /// For when the process has ended. Cancel-safe.
    pub async fn late_line(&mut self) -> Option<String> {
        timeout(LAST_WORDS_TIMEOUT, self.lines.recv()).await.ok()?
    }

    /// Why the process has ended.
    pub async fn last_words(&mut self) -> String {
        let _ = timeout(LAST_WORDS_TIMEOUT, async { while self.lines.recv().await.is_some() {} }).await;
        self.so_far().unwrap_or_else(|| "the connection to it has ended, with no message".into())
    }

    pub fn so_far(&self) -> Option<String> {
        let text = lock(&self.last).make_contiguous().join(" ");
        (!text.trim().is_empty()).then(|| text.trim().into())
    }
}

/// Without its end. `started` keeps the beginning of the line if the call is cancelled.
async fn read_line(reader: &mut (impl AsyncBufRead + Unpin), started: &mut Vec<u8>) -> Option<Vec<u8>> {
    let room = LINE_BYTES_MAX.saturating_sub(started.len());
    reader.take(room as u64).read_until(b'\n', started).await.ok()?;
    let mut line = Some(std::mem::take(started)).filter(|line| !line.is_empty())?;
    line.pop_if(|last| *last == b'\n');
    Some(line)
}
