//! `key issue`, `key show` and `key revoke`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;
use strew_protocol::{
    control::{Order, Report},
    dest::Dest,
    keys::{KeyId, Role},
    name::Name,
};
use strew_transport::keys::{Authority, Credential, Grant, Key};

use crate::cli::{Outcome, Usage, args, output, units};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make one more key file. This needs no network
    Issue {
        /// The file to write
        file: PathBuf,
        /// peer, publisher, admin or tracker
        #[arg(long)]
        role: Role,
        /// The only node that may join with this key
        #[arg(long)]
        name: Option<Name>,
        /// A publisher works only at or under this dest; repeat it for more
        #[arg(long, value_name = "PREFIX")]
        dest: Vec<Dest>,
        /// Who has the key, for the history
        #[arg(long, value_name = "NAME")]
        holder: Option<String>,
        /// How long it is valid
        #[arg(long, value_name = "TIME", default_value = "365d", value_parser = units::parse_time)]
        lifetime: Duration,
        /// ca.key from `strew init`
        #[arg(long, value_name = "FILE")]
        ca: PathBuf,
    },
    /// Print a key's id, role, holder, node or dests, and expiry
    Show { file: PathBuf },
    /// Shut a key out of the cluster for good, and close its connections
    Revoke {
        /// The key's file, or its id
        #[arg(value_name = "FILE|ID")]
        what: PathBuf,
        #[command(flatten)]
        reach: args::Reach,
    },
}

pub async fn run(command: Command, json: bool) -> Result<Outcome> {
    match command {
        Command::Issue { lifetime, .. } if lifetime.as_secs() == 0 => {
            Err(Usage("the lifetime must be at least 1s".into()))?
        }
        Command::Issue { file, role, name, dest, holder, lifetime, ca } => {
            let grant = Grant { role, name, holder, dests: dest };
            grant.check().map_err(|error| Usage(error.0))?;
            show(&Authority::load(&ca)?.issue_to(&file, grant, lifetime)?, json)
        }
        Command::Show { file } => show(&Key::read(&file)?.credential, json),
        Command::Revoke { what, reach } => {
            let cluster = reach.cluster.load()?;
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
            reach.ask(Report::Revoke(id), |order| (order == Order::Done).then_some(())).await?;
            match json {
                true => output::json(&json!({ "id": id.to_string(), "revoked": true })),
                false => output::line(&format!("Key {id} is revoked.")),
            }
        }
    }
    Ok(Outcome::Done)
}

fn show(key @ Credential { id, grant, .. }: &Credential, json: bool) {
    let Grant { role, name, holder, dests } = grant;
    if json {
        return output::json(&json!({
            "id": id.to_string(),
            "role": role.to_string(),
            "name": name,
            "expires": key.expiry(),
            "holder": holder,
            "dests": dests,
        }));
    }
    let holder = holder.as_ref().map(|holder| format!(" of {holder}")).unwrap_or_default();
    let bound = match name {
        Some(name) => format!(", for the node {name}"),
        None if dests.is_empty() => String::new(),
        None => format!(", at or under {}", Vec::from_iter(dests.iter().map(Dest::as_str)).join(", ")),
    };
    output::line(&format!("Key {id}{holder} has the {role} role{bound}, and expires on {}.", key.expiry()));
}
