//! The flags of the mirror, for a tracker or a master and for a peer or a worker.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use strew_mirror::{
    resolver::{Config, UpstreamUrl},
    server::Mirror,
};
use strew_peer::daemon::Daemon;

use super::{args, web};

const HUB_URL: &str = "https://huggingface.co";
const ANSWERS_FOLDER: &str = "mirror";

/// The URLs are parsed later, since clap's errors would quote a password.
#[derive(Args)]
#[group(skip)]
pub struct UpstreamFlags {
    /// Mirror this Hugging Face Hub [without a URL: huggingface.co]
    #[arg(long, value_name = "URL", num_args = 0..=1, default_missing_value = HUB_URL)]
    mirror_hf: Option<String>,
    /// Mirror this container registry, as in ghcr.io; repeat it, or separate with commas
    #[arg(long, value_name = "NAME[=URL]", value_delimiter = ',')]
    mirror_registry: Vec<String>,
    /// Registry credentials in Docker's config.json format, for images that every node may read
    #[arg(long, value_name = "FILE")]
    mirror_auth: Option<PathBuf>,
}

impl UpstreamFlags {
    pub fn config(self, data_dir: &Path) -> Result<Config> {
        // A variable cannot be set without a value.
        let hub = match self.mirror_hf.as_deref() {
            None | Some("false" | "0") => None,
            Some("true" | "1") => Some(HUB_URL),
            Some(url) => Some(url),
        };
        Ok(Config {
            hub: hub.map(|url| UpstreamUrl::parse("--mirror-hf", url)).transpose()?,
            registries: self.mirror_registry.iter().map(|text| text.parse()).collect::<Result<_, _>>()?,
            auth_file: self.mirror_auth,
            folder: data_dir.join(ANSWERS_FOLDER),
        })
    }
}

pub fn parse_address(text: &str) -> Result<SocketAddr> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok((Ipv4Addr::LOCALHOST, text.parse().context("a port is from 0 to 65535")?).into());
    }
    let address = args::parse_address(text)?;
    ensure!(address.port() != 0 || text.ends_with(":0"), "give a port, as in 7442 or 0.0.0.0:7442");
    Ok(address)
}

/// `None` without `--mirror`.
pub fn serve(args: &args::Peer, daemon: &mut Daemon) -> Result<Option<Mirror>> {
    let Some(address) = args.mirror else { return Ok(None) };
    let listener = web::listen(address.ip(), address.port())
        .with_context(|| format!("cannot serve the mirror on {address}"))?;
    Ok(Some(Mirror::start(listener, &args.data_dir, daemon)?))
}
