//! The flags with which a tracker or a master uses etcd.

use std::path::PathBuf;

use clap::Args;
use strew_tracker::daemon::EtcdConfig;

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// Elect a leader among several trackers, and keep the records in this etcd
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    etcd: Vec<String>,
    /// The certificate authority of etcd [default: the system's]
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd and its private key, in one PEM file
    #[arg(long, value_name = "FILE")]
    etcd_key: Option<PathBuf>,
    /// The user to sign in to etcd as
    #[arg(long, value_name = "NAME")]
    etcd_user: Option<String>,
    /// A file with that user's password
    #[arg(long, value_name = "FILE")]
    etcd_password_file: Option<PathBuf>,
}

impl Flags {
    /// `None` without `--etcd`.
    pub fn config(self) -> Option<EtcdConfig> {
        let config = EtcdConfig {
            urls: self.etcd,
            authority: self.etcd_ca,
            identity: self.etcd_key,
            user: self.etcd_user,
            password_file: self.etcd_password_file,
        };
        (!config.urls.is_empty()).then_some(config)
    }
}
