//! `key issue`, `key show` and `key revoke`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;
use strew_protocol::{
    control::{Order, Report},
    keys::{KeyId, Role},
    name::Name,
};
use strew_transport::keys::{Authority, Credential, Key};

use super::lists;
use crate::cli::{Outcome, Usage, args, output, units};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make one more key file. This needs no network
    Issue {
        /// The file to write
        file: PathBuf,
        /// peer, admin or tracker
        #[arg(long)]
        role: Role,
        /// The only node that may join with this key
        #[arg(long)]
        name: Option<Name>,
        /// How long it is valid
        #[arg(long, value_name = "TIME", default_value = "365d", value_parser = units::parse_time)]
        lifetime: Duration,
        /// ca.key from `strew init`
        #[arg(long, value_name = "FILE")]
        ca: PathBuf,
    },
    /// Print a key's id, role, node and expiry
    Show { file: PathBuf },
    /// Shut a key out of the cluster for good, and close its connections
    Revoke {
        /// The key's file, or its id
        #[arg(value_name = "FILE|ID")]
        what: PathBuf,
        /// Give up after this long
        #[arg(long, value_name = "TIME", value_parser = units::parse_time)]
        timeout: Option<Duration>,
        #[command(flatten)]
        cluster: args::Cluster,
    },
}

pub async fn run(command: Command, json: bool) -> Result<Outcome> {
    match command {
        Command::Issue { lifetime, .. } if lifetime.as_secs() == 0 => {
            Err(Usage("the lifetime must be at least 1s".into()))?
        }
        Command::Issue { role: Role::Admin | Role::Tracker, name: Some(_), .. } => {
            Err(Usage("only a key with the peer role can be bound to a --name".into()))?
        }
        Command::Issue { file, role, name, lifetime, ca } => {
            show(&Authority::load(&ca)?.issue_to(&file, role, name.as_ref(), lifetime)?, json)
        }
        Command::Show { file } => show(&Key::read(&file)?.credential, json),
        Command::Revoke { what, timeout, cluster } => {
            let cluster = cluster.load()?;
            let id = match what.to_string_lossy().parse::<KeyId>() {
                Ok(id) => id,
                Err(_) => {
                    let key = Key::read(&what)?;
                    ensure!(
                        key.cluster == cluster.0.cluster,
                        "{} is a key of another cluster",
                        what.display()
                    );
                    key.credential.id
                }
            };
            let answers = lists::ask(cluster, &[Report::Revoke(id)], false, timeout).await?;
            let [Order::Done] = answers[..] else { return Err(lists::unexpected()) };
            match json {
                true => output::json(&json!({ "id": id.to_string(), "revoked": true })),
                false => output::line(&format!("Key {id} is revoked.")),
            }
        }
    }
    Ok(Outcome::Done)
}

fn show(key @ Credential { id, role, name, .. }: &Credential, json: bool) {
    if json {
        return output::json(
            &json!({ "id": id.to_string(), "role": role.to_string(), "name": name, "expires": key.expiry() }),
        );
    }
    let node = name.as_ref().map(|name| format!(", for the node {name}")).unwrap_or_default();
    output::line(&format!("Key {id} has the {role} role{node}, and expires on {}.", key.expiry()));
}
