//! `values`: what programs have broadcast, and have not destroyed.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use strew_client::internal::{Conversation, Handle};
use strew_protocol::{
    control::{Found, Order, Report, ValueInfo},
    name::Name,
    spec::BroadcastId,
};

use crate::cli::{
    Outcome, args,
    output::{self, or_dash},
    units,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Destroy these values on all nodes: their numbers from the list, or their handles
    #[arg(long, value_name = "VALUE", num_args = 1.., value_parser = parse_value)]
    rm: Vec<BroadcastId>,
    #[command(flatten)]
    reach: args::Reach,
}

fn parse_value(text: &str) -> Result<BroadcastId> {
    let number = u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(BroadcastId);
    let of_handle = || text.parse().ok().map(Handle::number);
    number.or_else(of_handle).context("give a number from `strew values`, or a handle")
}

pub async fn run(Args { rm, reach }: Args, json: bool) -> Result<Outcome> {
    if rm.is_empty() {
        let read = |order| if let Order::Values(values) = order { Some(values) } else { None };
        let mut values = reach.ask(Report::Values, read).await?;
        values.sort_by_key(|value| value.unix_seconds);
        print_list(&values, json);
        return Ok(Outcome::Done);
    }
    let destroy_all = async |tracker: &mut Conversation| {
        let mut results = Vec::new();
        for &value in &rm {
            results.push((value.to_string(), destroy(tracker, value).await?));
        }
        Ok(results)
    };
    let results = reach.converse(destroy_all).await?;
    if json {
        output::json(
            &results.iter().map(|(value, existed)| json!({ "value": value, "existed": existed })).collect(),
        );
        return Ok(Outcome::Done);
    }
    for (value, existed) in results {
        output::line(&format!("{value} {}.", if existed { "is destroyed" } else { "was gone already" }));
    }
    Ok(Outcome::Done)
}

/// Returns whether there was such a value.
async fn destroy(tracker: &mut Conversation, broadcast: BroadcastId) -> Result<bool> {
    loop {
        let read = |order| if let Order::Found { answer, .. } = order { Some(answer) } else { None };
        match tracker.ask(&[Report::Release { request: 0, broadcast, destroys: true }], read).await? {
            Found::Released => return Ok(true),
            Found::Gone => return Ok(false),
            Found::Failed(why) => bail!("cannot destroy {broadcast}: {why}"),
            Found::NotYet | Found::Here(_) => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    }
}

fn print_list(values: &[ValueInfo], json: bool) {
    let object = |value: &ValueInfo| {
        json!({
            "value": value.broadcast.to_string(),
            "handle": Handle::new(value.broadcast, value.seal.id).to_string(),
            "bytes": value.seal.size,
            "published": units::date(value.unix_seconds),
            "publisher": value.publisher,
            "holders": value.holders,
        })
    };
    let row = |value: &ValueInfo| {
        [
            value.broadcast.to_string(),
            units::size(value.seal.size),
            units::date(value.unix_seconds),
            or_dash(value.publisher.as_ref().map(Name::to_string).unwrap_or_default()),
            value.holders.to_string(),
        ]
    };
    match json {
        true => output::json(&values.iter().map(object).collect::<Value>()),
        false if values.is_empty() => {
            output::line("There are no values. Programs make them with the libraries.")
        }
        false => output::table(["VALUE", "SIZE", "PUBLISHED", "BY", "NODES"], values.iter().map(row)),
    }
}
