//! `doctor`: gathers facts from this machine, the tracker and the nodes.

mod findings;

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use strew_client::internal::find_daemon;
use strew_mirror::messages::{Numbered, Question, Reply, UpstreamCheck};
use strew_protocol::{
    checkup::{self, Checkup, Survey},
    control::{Order, Report},
    features::Feature,
    frame,
    keys::Role,
};
use strew_transport::{
    endpoint::Endpoint,
    keys::Key,
    session::{Session, Trackers},
};
use tokio::time::{Instant, timeout_at};

use self::findings::{Finding, Level, Machine};
use crate::cli::{Outcome, args, output, stop_signal, units, variables};

/// A node's own probes take at most half of this.
const PATIENCE: Duration = Duration::from_secs(10);
const MEND_TRACKER: &str = "mend that on the tracker's machine; its log may say more";

#[derive(clap::Args)]
pub struct Args {
    /// Give up after this long
    #[arg(long, value_name = "TIME", value_parser = units::parse_time)]
    timeout: Option<Duration>,
    #[command(flatten)]
    cluster: args::Cluster,
}

pub async fn run(args: Args, json: bool) -> Result<Outcome> {
    let found = tokio::select! {
        found = examine(&args.cluster) => found?,
        why = stop_signal(args.timeout)? => bail!(why),
    };
    let is_well = found.iter().all(|finding| finding.level != Level::Failed);
    if json {
        let object = |Finding { check, level, text, remedy }: &Finding| json!({ "check": check, "result": level.name(), "text": text, "remedy": remedy });
        output::json(&json!({ "ok": is_well, "checks": found.iter().map(object).collect::<Value>() }));
    } else {
        for Finding { check, level, text, remedy } in &found {
            output::line(&format!("{:8} {check:9} {text}", level.name()));
            remedy.iter().for_each(|remedy| output::line(&format!("{:18} -> {remedy}", "")));
        }
    }
    Ok(if is_well { Outcome::Done } else { Outcome::Failed })
}

async fn examine(cluster: &args::Cluster) -> Result<Vec<Finding>> {
    let key = match cluster.key.as_deref().map(Key::load) {
        Some(Ok(key)) => key,
        Some(Err(why)) => {
            return Ok(vec![Finding::failed(
                "key",
                why.0,
                "give --key a valid file from `strew init` or `strew key issue`",
            )]);
        }
        None => {
            return Ok(vec![Finding::failed(
                "key",
                "no key is given",
                "give --key FILE, or set STREW_KEY; `strew init DIR` makes keys",
            )]);
        }
    };
    let (endpoint, mut found) = (Endpoint::client(&key)?, findings::key(&key));
    let asked = match &cluster.tracker {
        Some(trackers) => ask(&endpoint, trackers, key.role(), &mut found).await,
        None => Err(anyhow::anyhow!("no tracker is given")),
    };
    let mut machines = Vec::new();
    match asked {
        Ok((mut session, survey)) => {
            found.extend(findings::tracker(&survey, &session, checkup::unix_seconds()));
            let (own, nodes) =
                tokio::join!(endpoint.examine(survey.partners.clone(), None), collect(&mut session, &survey));
            machines.extend([Machine::own(own)].into_iter().chain(nodes));
            found.extend(findings::silent(&survey, &machines));
            if key.role() != Role::Publisher {
                found.extend(check_upstreams(&mut session).await.iter().map(findings::upstream));
            }
        }
        Err(why) => {
            let remedy = match why.is::<Refused>() {
                true => MEND_TRACKER,
                false => "check --tracker or STREW_TRACKER, and open UDP port 7440 there",
            };
            found.push(Finding::failed("tracker", why.to_string(), remedy));
            machines.push(Machine::own(endpoint.examine(Vec::new(), None).await));
        }
    }
    found.extend(findings::machines(&machines));
    found.push(findings::daemon(
        find_daemon(cluster.key.as_deref(), variables::peer_data_dir().as_deref()).await.map(drop),
    ));
    endpoint.close().await;
    Ok(found)
}

/// The tracker was reached, and has said why it does not answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refused(String);

/// What the tracker says is wrong with itself and with the nodes is added to `found`.
async fn ask(
    endpoint: &Endpoint,
    trackers: &Trackers,
    role: Role,
    found: &mut Vec<Finding>,
) -> Result<(Session, Survey)> {
    let mut session = Session::connect(endpoint, trackers, None).await?;
    session.send(&if role == Role::Admin { Report::Examine } else { Report::Survey });
    loop {
        match session.next().await? {
            Order::Warning(why) => found.push(Finding::failed("tracker", why, MEND_TRACKER)),
            Order::Troubles(by_node) => found.extend(findings::troubles(&by_node)),
            Order::Survey(survey) => return Ok((session, survey)),
            Order::Refused(why) => bail!(Refused(why)),
            _ => bail!("the tracker answered another question"),
        }
    }
}

/// The tracker asks the upstreams, since it is the one that must reach them.
async fn check_upstreams(session: &mut Session) -> Vec<UpstreamCheck> {
    if !session.features().has(Feature::Mirror) {
        return Vec::new();
    }
    session.send(&Report::Mirror(frame::encode(&(0_u64, Question::CheckUpstreams))));
    let deadline = Instant::now() + PATIENCE;
    while let Ok(Ok(order)) = timeout_at(deadline, session.next()).await {
        if let Order::Mirror(bytes) = order {
            let Ok((_, Reply::Upstreams(checks))) = frame::decode::<Numbered<Reply>>(&bytes) else { break };
            return checks;
        }
    }
    Vec::new()
}

async fn collect(session: &mut Session, survey: &Survey) -> Vec<Machine> {
    let (mut nodes, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    while nodes.len() < survey.asked.len()
        && let Ok(Ok(Order::Examined(name, checkup @ Checkup { unix_seconds, .. }))) =
            timeout_at(deadline, session.next()).await
    {
        nodes.push(Machine {
            name: Some(name),
            clock_ahead: unix_seconds - checkup::unix_seconds(),
            checkup,
        });
    }
    nodes
}
