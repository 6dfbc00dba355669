//! One ssh process. Its arguments are the host and `sh`. All else goes through its standard input.

use std::{
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use strew_protocol::{checkup::VERSION, lock, name::Name, printable};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    task::JoinHandle,
    time::timeout,
};

use super::messages::{FromGuest, MARK, ToGuest};

/// Options in `--ssh-command` come first, and so win. Compression is for the binary.
const OPTIONS: &str =
    "-T -C -o BatchMode=yes -o ConnectTimeout=10 -o ServerAliveInterval=5 -o ServerAliveCountMax=3";
const LOGIN_PATIENCE: Duration = Duration::from_secs(60);
const LINE_BYTES_MAX: u64 = 64 << 10;
const COMPLAINT_BYTES_KEPT: usize = 600;

pub struct Link {
    child: Child,
    orders: Option<ChildStdin>,
    answers: BufReader<ChildStdout>,
    /// The end of its standard error, and the task that reads that.
    complaint: (Arc<Mutex<Vec<u8>>>, JoinHandle<()>),
}

impl Link {
    pub fn spawn(command: &[String], user: Option<&Name>, host: &Name) -> Result<Self> {
        let mut ssh = Command::new(&command[0]);
        ssh.args(&command[1..])
            .args(OPTIONS.split(' '))
            .args(user.iter().flat_map(|user| ["-l", user.as_str()]))
            .args([host.as_str(), "sh"]);
        // Ctrl-C is for us alone, so that we can see the hosts clean up.
        ssh.process_group(0)
            .kill_on_drop(true)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = ssh.spawn().with_context(|| format!("cannot run {}", command[0]))?;
        let (answers, mut errors) =
            child.stdout.take().zip(child.stderr.take()).context("it has no pipes")?;
        let complaint = Arc::new(Mutex::new(Vec::new()));
        let (kept, mut chunk) = (complaint.clone(), [0; 512]);
        let reader = tokio::spawn(async move {
            while let Ok(count @ 1..) = errors.read(&mut chunk).await {
                let kept = &mut *lock(&kept);
                kept.extend(&chunk[..count]);
                kept.drain(..kept.len().saturating_sub(COMPLAINT_BYTES_KEPT));
            }
        });
        Ok(Self {
            orders: child.stdin.take(),
            child,
            answers: BufReader::new(answers),
            complaint: (complaint, reader),
        })
    }

    /// Returns whether the host needs the binary.
    pub async fn log_in(&mut self) -> Result<bool> {
        let size = std::fs::metadata("/proc/self/exe").context("cannot read this program")?.len();
        self.write(format!("version='strew {VERSION}' size={size}\n{}", include_str!("start.sh")).as_bytes())
            .await;
        let line = timeout(LOGIN_PATIENCE, self.line()).await.ok().context("the login does not finish")??;
        let Some(system) = line.strip_prefix("missing ") else { return Ok(false) };
        let own = format!("Linux {}", rustix::system::uname().machine().to_string_lossy());
        if system != own {
            bail!("it is {}, and this binary is for {own}; install strew {VERSION} there", printable(system));
        }
        Ok(true)
    }

    pub async fn install(&mut self, binary: &[u8]) -> Result<()> {
        self.write(binary).await;
        self.line().await.map(drop)
    }

    pub async fn tell(&mut self, order: &ToGuest) {
        self.write(format!("{}\n", serde_json::json!(order)).as_bytes()).await;
    }

    pub async fn hear(&mut self) -> Result<FromGuest> {
        match serde_json::from_str(&self.line().await?).context("its strew says something unknown")? {
            FromGuest::Failed(why) => bail!(printable(why)),
            answer => Ok(answer),
        }
    }

    /// Returns once the guest has cleaned up, or after `patience`.
    pub async fn close(mut self, patience: Duration) {
        self.orders.take();
        let _ = timeout(patience, self.child.wait()).await;
    }

    /// If it fails, the next read says why.
    async fn write(&mut self, bytes: &[u8]) {
        if let Some(orders) = &mut self.orders {
            let _ = orders.write_all(bytes).await;
        }
    }

    async fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        while (&mut self.answers)
            .take(LINE_BYTES_MAX)
            .read_until(b'\n', &mut line)
            .await
            .is_ok_and(|count| count > 0)
        {
            if let Some((_, text)) = String::from_utf8_lossy(&std::mem::take(&mut line)).split_once(MARK) {
                return Ok(text.trim_end().into());
            }
        }
        // A shared ssh connection may keep the pipe open.
        if !self.complaint.1.is_finished() {
            let _ = timeout(Duration::from_millis(500), &mut self.complaint.1).await;
        }
        match Vec::from_iter(String::from_utf8_lossy(&lock(&self.complaint.0)).lines().map(printable))
            .join(" ")
            .trim()
        {
            "" => bail!("ssh has ended; check that `ssh HOST sh` works without a prompt"),
            said => bail!("{said}"),
        }
    }
}
