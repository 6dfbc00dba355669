//! `cancel`, `limit` and `forget`.

use anyhow::Result;
use serde_json::{Value, json};
use strew_protocol::{
    control::{CancelledSend, NewRate, NodeRates, Order, RateChange, Rates, Report},
    dest::Dest,
    name,
    selector::Selector,
};

use crate::cli::{Outcome, args, output, units};

#[derive(clap::Args)]
pub struct Cancel {
    /// The dest
    dest: Dest,
    #[command(flatten)]
    reach: args::Reach,
}

#[derive(clap::Args)]
pub struct Limit {
    /// `all`, or a comma list of names, ranges (gpu[01-64]) and labels (pool=gpu), or @FILE
    #[arg(value_parser = args::parse_selector)]
    selector: Selector,
    #[command(flatten)]
    except: args::Except,
    /// The most that each node sends, over all transfers, as in 2Gbit; `none` lifts it
    #[arg(long, value_name = "RATE", value_parser = parse_new_rate)]
    max_upload: Option<NewRate>,
    /// The most that each node receives, over all transfers; `none` lifts it
    #[arg(long, value_name = "RATE", value_parser = parse_new_rate)]
    max_download: Option<NewRate>,
    #[command(flatten)]
    reach: args::Reach,
}

#[derive(clap::Args)]
pub struct Forget {
    /// Names, ranges (gpu[01-64]) or @FILE; `all` and labels (pool=gpu) stand for the dead among their nodes
    #[arg(value_parser = args::parse_selector)]
    selector: Selector,
    #[command(flatten)]
    except: args::Except,
    #[command(flatten)]
    reach: args::Reach,
}

fn parse_new_rate(text: &str) -> Result<NewRate> {
    Ok(NewRate(if text.eq_ignore_ascii_case("none") { None } else { Some(units::parse_rate(text)?) }))
}

pub async fn cancel(Cancel { dest, reach }: Cancel, json: bool) -> Result<Outcome> {
    let read = |order| if let Order::CancelledSends(sends) = order { Some(sends) } else { None };
    let sends = reach.ask(Report::Cancel(dest.clone()), read).await?;
    if json {
        let object = |send: &CancelledSend| json!({ "version": send.version, "delivered": send.delivered });
        output::json(&json!({ "dest": dest, "cancelled": sends.iter().map(object).collect::<Value>() }));
        return Ok(Outcome::Done);
    }
    for CancelledSend { version, delivered } in &sends {
        output::line(&match version.filter(|_| !delivered.is_empty()) {
            None => format!("Cancelled a send to {dest}. Nothing has changed."),
            Some(number) => {
                let names = name::fold(delivered);
                format!(
                    "Cancelled a send to {dest}. Its version {number} had reached {names}, and stays there; \
                     `strew switch {dest} previous --to '{names}'` rolls it back."
                )
            }
        });
    }
    Ok(Outcome::Done)
}

pub async fn limit(args: Limit, json: bool) -> Result<Outcome> {
    let change = RateChange { upload: args.max_upload, download: args.max_download };
    let read = |order| if let Order::NodeRates(nodes) = order { Some(nodes) } else { None };
    let nodes = args.reach.ask(Report::Limit(args.except.apply(&args.selector)?, change), read).await?;
    if json {
        let object = |NodeRates { name, rates, problem }: &NodeRates| {
            json!({
                "name": name,
                "ok": problem.is_none(),
                "error": problem,
                "max_upload": rates.max_upload,
                "max_download": rates.max_download,
            })
        };
        output::json(&json!({ "targets": nodes.iter().map(object).collect::<Value>() }));
    } else {
        for (names, text) in output::groups(nodes.iter().map(|node| (&node.name, describe(node.rates)))) {
            output::line(&format!("{names}: {text}"));
        }
    }
    if change == RateChange::default() {
        return Ok(Outcome::Done);
    }
    let problems = nodes.iter().filter_map(|node| Some((&node.name, node.problem.clone()?)));
    for (names, problem) in output::groups(problems) {
        output::note(&format!("error: the limit is not in force on {names}: {problem}"));
    }
    Ok(Outcome::of(nodes.iter().filter(|node| node.problem.is_none()).count(), nodes.len()))
}

fn describe(Rates { max_upload, max_download }: Rates) -> String {
    let shown = |rate: Option<u64>| {
        rate.map_or("not limited".into(), |rate| format!("at most {}", units::rate(rate, 1.0)))
    };
    format!("upload {}, download {}", shown(max_upload), shown(max_download))
}

pub async fn forget(args: Forget, json: bool) -> Result<Outcome> {
    let selector = args.except.apply(&args.selector)?;
    let read = |order| {
        if let Order::Forgotten { forgotten, alive } = order { Some((forgotten, alive)) } else { None }
    };
    let (forgotten, alive) = args.reach.ask(Report::Forget(selector.clone()), read).await?;
    if json {
        output::json(&json!({ "forgotten": forgotten, "alive": alive }));
    } else if !forgotten.is_empty() {
        output::line(&format!("Forgot {}.", name::fold(&forgotten)));
    } else if alive.is_empty() {
        output::line(&format!("No node of {selector} is dead."));
    }
    if alive.is_empty() {
        return Ok(Outcome::Done);
    }
    output::note(&format!(
        "error: only dead nodes are forgotten, and these are alive: {}; one that has just failed counts as dead within 10 s",
        name::fold(&alive)
    ));
    Ok(Outcome::of(forgotten.len(), forgotten.len() + alive.len()))
}
