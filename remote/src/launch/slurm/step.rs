//! Sorts what one `srun --label` prints by node.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use strew_protocol::name::{self, Name};
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    task::JoinSet,
    time::{self, Instant},
};

use crate::{
    launch::{
        Line, Process,
        line::write_orders,
        process::{Errors, LINE_BYTES_MAX, LOGIN_TIMEOUT, Output},
        script::{self, Greeting},
    },
    messages::{FromGuest, MARK},
};

/// srun sends the binary to each node itself. It is given up on if it is slower than this, in bytes per second.
const SHIPPING_RATE_MIN: f64 = 250e3;
/// A site's prolog may check each node before the job's first step.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(600);
/// srun names the nodes that have failed one after another.
const BLAME_TIME: Duration = Duration::from_millis(200);

const LAUNCH_FAILURE: &str = "failed on node ";

pub struct Step {
    process: Process,
    tasks: Tasks,
}

/// By the label of their lines.
#[derive(Default)]
struct Tasks(HashMap<u32, Task>);

struct Task {
    node: Name,
    /// Slurm breaks lines of more than 1 KiB.
    unfinished: Vec<u8>,
}

enum Event {
    Greeting(Name, Greeting),
    Answer(Name, FromGuest),
    /// srun says that these nodes have failed.
    Failure(BTreeSet<Name>, String),
    End(String),
}

/// Why each of some nodes is of no use. There is at least one.
pub type Failures = BTreeMap<Name, String>;

impl Step {
    pub fn new(process: Process) -> Self {
        Self { process, tasks: Tasks::default() }
    }

    /// Gives each node's last greeting. After an error the step is of no use, but one without those nodes may be.
    pub async fn launch(
        &mut self,
        nodes: &BTreeSet<Name>,
        ships: bool,
    ) -> Result<BTreeMap<Name, Greeting>, Failures> {
        let Process { input, output, errors, .. } = &mut self.process;
        let mut greetings = self.tasks.greetings(output, errors, nodes, LAUNCH_TIMEOUT).await?;
        let missing = greetings.iter().filter(|(_, greeting)| **greeting == Greeting::Missing);
        let missing = BTreeSet::from_iter(missing.map(|(node, _)| node.clone()));
        if !ships || missing.is_empty() {
            return Ok(greetings);
        }
        let parcel = script::parcel().await.map_err(|error| blame(&missing, &format!("{error:#}")))?;
        let time =
            LOGIN_TIMEOUT + Duration::from_secs_f64((parcel.len() * nodes.len()) as f64 / SHIPPING_RATE_MIN);
        let write = async {
            // The line end is for a guest that runs already, and skips all this.
            let _ = input.write_all(parcel).await;
            let _ = input.write_all(b"\n").await;
            std::future::pending().await
        };
        greetings.extend(tokio::select! {
            later = self.tasks.greetings(output, errors, &missing, time) => later?,
            () = write => unreachable!(),
        });
        Ok(greetings)
    }

    /// The lines work for as long as the future runs. `sweep` gives a command that cleans up after killed guests.
    pub fn into_lines(
        self,
        nodes: Vec<Name>,
        sweep: impl Fn(&BTreeSet<Name>) -> Option<Command>,
    ) -> (Vec<(Name, Line)>, impl Future<Output = ()>) {
        let Self { process: Process { mut child, input, mut output, mut errors }, mut tasks } = self;
        let orders = write_orders(input);
        let mut lines = Vec::new();
        let mut listeners = BTreeMap::new();
        for node in nodes {
            let (line, answers) = Line::new(node.clone(), orders.clone());
            listeners.insert(node.clone(), answers);
            lines.push((node, line));
        }
        let reader = async move {
            let mut sweeps = JoinSet::new();
            let mut is_over = false;
            while !is_over {
                let (nodes, why) = match tasks.next(&mut output, &mut errors).await {
                    Event::Greeting(..) => continue,
                    Event::Answer(node, answer) => {
                        let has_left = answer == FromGuest::Left;
                        if let Some(answers) = listeners.get(&node) {
                            answers.add(answer);
                        }
                        if has_left {
                            listeners.remove(&node);
                        }
                        continue;
                    }
                    Event::Failure(nodes, why) => (nodes, why),
                    Event::End(why) => {
                        is_over = true;
                        (listeners.keys().cloned().collect(), why)
                    }
                };
                let killed =
                    BTreeMap::from_iter(nodes.iter().filter_map(|node| listeners.remove_entry(node)));
                for answers in killed.values() {
                    answers.add(FromGuest::Failed(why.clone()));
                }
                let nodes = BTreeSet::from_iter(killed.keys().cloned());
                if !nodes.is_empty()
                    && let Some(Ok(mut process)) = sweep(&nodes).map(Process::spawn)
                {
                    // The lines stay open meanwhile, so that the sender waits for this.
                    sweeps.spawn(async move {
                        let _ = process.child.wait().await;
                        drop((process, killed));
                    });
                }
            }
            sweeps.join_all().await;
            let _ = child.wait().await;
        };
        (lines, reader)
    }
}

impl Tasks {
    async fn greetings(
        &mut self,
        output: &mut Output,
        errors: &mut Errors,
        nodes: &BTreeSet<Name>,
        time: Duration,
    ) -> Result<BTreeMap<Name, Greeting>, Failures> {
        let mut greetings = BTreeMap::new();
        let mut failures = Failures::new();
        let mut deadline = Instant::now() + time;
        let why = loop {
            if greetings.len() == nodes.len() && failures.is_empty() {
                return Ok(greetings);
            }
            match time::timeout_at(deadline, self.next(output, errors)).await {
                Ok(Event::Greeting(node, greeting)) if nodes.contains(&node) => {
                    greetings.insert(node, greeting);
                }
                Ok(Event::Failure(failed, why)) => {
                    failures.extend(blame(failed.intersection(nodes), &why));
                    if !failures.is_empty() {
                        deadline = Instant::now() + BLAME_TIME;
                    }
                }
                Ok(Event::Greeting(..) | Event::Answer(..)) => {}
                Ok(Event::End(why)) => break why,
                Err(_) => break format!("its task does not start. {}", errors.so_far().unwrap_or_default()),
            }
        };
        // srun kills the other tasks when one does not start, and those nodes are not to blame.
        if failures.values().any(|why| why.contains(LAUNCH_FAILURE)) {
            failures.retain(|_, why| why.contains(LAUNCH_FAILURE));
        }
        let silent = nodes.iter().filter(|node| !greetings.contains_key(node));
        Err(if failures.is_empty() { blame(silent, why.trim()) } else { failures })
    }

    /// Cancel-safe.
    async fn next(&mut self, output: &mut Output, errors: &mut Errors) -> Event {
        let failure = |line: String| failed_nodes(&line).map(|nodes| Event::Failure(nodes, line));
        loop {
            let event = tokio::select! {
                biased;
                Some(line) = errors.lines.recv() => failure(line),
                line = output.line() => match line {
                    Some(line) => self.read(&line),
                    None => match errors.late_line().await {
                        Some(line) => failure(line),
                        None => Some(Event::End(errors.last_words().await)),
                    },
                },
            };
            if let Some(event) = event {
                return event;
            }
        }
    }

    fn read(&mut self, line: &[u8]) -> Option<Event> {
        let (label, text) = line.split_at(line.windows(2).position(|pair| pair == b": ")?);
        // In a heterogeneous job, the component comes before the task.
        let label = str::from_utf8(label).ok()?.split_whitespace().last()?.parse().ok()?;
        let text = &text[2..];
        let marked = text.strip_prefix(MARK.as_bytes());
        if let Some(greeting) = marked.filter(|text| text.first().is_some_and(u8::is_ascii_alphabetic)) {
            let greeting = String::from_utf8_lossy(greeting);
            let (node, greeting) = Greeting::parse(&greeting);
            let node: Name = node.parse().ok()?;
            self.0.insert(label, Task { node: node.clone(), unfinished: Vec::new() });
            return Some(Event::Greeting(node, greeting));
        }
        let Task { node, unfinished } = self.0.get_mut(&label)?;
        match marked {
            Some(start) => *unfinished = start.into(),
            None if (1..LINE_BYTES_MAX).contains(&unfinished.len()) => unfinished.extend(text),
            None => return None,
        }
        let answer = serde_json::from_slice(unfinished).ok()?;
        unfinished.clear();
        Some(Event::Answer(node.clone(), answer))
    }
}

fn blame<'a>(nodes: impl IntoIterator<Item = &'a Name>, why: &str) -> Failures {
    nodes.into_iter().map(|node| (node.clone(), why.into())).collect()
}

/// The nodes on which a line of srun's says that the task has failed, or has not started.
fn failed_nodes(line: &str) -> Option<BTreeSet<Name>> {
    let error = line.strip_prefix("srun: error: ")?;
    let list = match error.split_once(LAUNCH_FAILURE).or_else(|| error.split_once("Node failure on ")) {
        Some((_, rest)) => rest.split(':').next()?,
        None => error.split_once(": task")?.0,
    };
    name::expand_list(list).ok()
}
