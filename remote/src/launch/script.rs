//! The script that starts strew on a host, what it answers, and the copy of this binary that it may need.

use std::{fs::File, io, path::Path};

use anyhow::{Context, Result, bail};
use flate2::{Compression, write::GzEncoder};
use strew_protocol::{checkup::VERSION, printable};
use tokio::sync::OnceCell;

use super::Role;

static PARCEL: OnceCell<Vec<u8>> = OnceCell::const_new();

/// What the script says, after the mark.
#[derive(Debug, PartialEq)]
pub enum Greeting {
    /// strew runs, and has the standard input and output from here on.
    Ready,
    /// The host waits for [`parcel`], if the script may ship.
    Missing,
    Failed(String),
}

/// `known` is a path on the host at which this version may be.
pub fn text(role: Role, known: &Path, may_ship: bool) -> String {
    let known = known.to_str().and_then(|path| shlex::try_quote(path).ok()).unwrap_or_default();
    let role = role.arguments();
    format!(
        "version='strew {VERSION}' role='{role}' known={known} may_ship={may_ship}\n{}",
        include_str!("start.sh")
    )
}

impl Greeting {
    /// Also gives the host's name in Slurm.
    pub fn parse(line: &str) -> (&str, Self) {
        let mut words = line.splitn(3, ' ');
        let [word, node, detail] = [(); 3].map(|()| words.next().unwrap_or_default().trim());
        let own = format!("Linux {}", rustix::system::uname().machine().to_string_lossy());
        let greeting = match word {
            "ready" => Self::Ready,
            "missing" if detail == own => Self::Missing,
            "missing" => Self::Failed(format!(
                "it is {}, and this binary is for {own}; install strew {VERSION} there",
                printable(detail)
            )),
            _ => Self::Failed(printable(detail)),
        };
        (node, greeting)
    }

    pub fn require_ready(self) -> Result<()> {
        match self {
            Self::Ready => Ok(()),
            Self::Missing => bail!("it has not taken its copy of strew"),
            Self::Failed(why) => bail!(why),
        }
    }
}

/// A line with the size, and this binary through gzip.
pub async fn parcel() -> Result<&'static [u8]> {
    let pack = || {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::new(2));
        io::copy(&mut File::open("/proc/self/exe")?, &mut encoder)?;
        let packed = encoder.finish()?;
        io::Result::Ok([format!("{}\n", packed.len()).into_bytes(), packed].concat())
    };
    let make = async || tokio::task::spawn_blocking(pack).await?.context("cannot read this program");
    Ok(PARCEL.get_or_try_init(make).await?)
}

pub fn is_shipping() -> bool {
    PARCEL.initialized()
}
