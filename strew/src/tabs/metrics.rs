//! `/metrics` and `/readyz`. Every label has a fixed set of values, so the series do not grow with the cluster.

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use strew_deploy::{
    app::{AppState, Resources},
    messages::WorkerState,
};
use strew_peer::daemon::Monitor;
use strew_protocol::lock;
use strew_tracker::{Conditions, Tracker};
use strew_ui::{Problem, server::Probes};

use super::{Leader, Subject, process::Stat, status};

/// The figures of one scrape.
struct Sheet(Registry);

pub fn probes(subject: &Subject) -> Probes {
    let (measured, asked) = (subject.clone(), subject.clone());
    Probes::new(move || scrape(measured.clone()), move || check_ready(asked.clone()))
}

async fn check_ready(subject: Subject) -> Result<(), Problem> {
    if let Some(tracker) = &subject.tracker {
        tracker.look(|_, _| ()).await?;
    }
    // This is served without a token, so it does not say where the tracker is.
    if let Some(peer) = &subject.peer
        && status::look(peer).await?.lost.is_some()
    {
        return Err(Problem::unavailable("It has not joined a tracker."));
    }
    match subject.board.is_some_and(|board| !lock(&board).is_registered) {
        true => Err(Problem::unavailable("It has not registered with a master.")),
        false => Ok(()),
    }
}

async fn scrape(subject: Subject) -> Result<String, Problem> {
    let sheet = Sheet(Registry::new());
    sheet.labelled("strew_build_info", "Always 1.", "version", [(env!("CARGO_PKG_VERSION"), 1.0)]);
    sheet.add("strew_ready", "Whether /readyz succeeds.", check_ready(subject.clone()).await.is_ok().into());
    if let Some(stat) = Stat::read("/proc/self".as_ref()) {
        sheet.add("process_cpu_seconds_total", "CPU time of the daemon.", stat.cpu_seconds);
        sheet.add(
            "process_resident_memory_bytes",
            "Resident memory of the daemon.",
            stat.resident_bytes as f64,
        );
    }
    // A standby has none of the leader's figures.
    if let Some(tracker) = &subject.tracker {
        let _ = sheet.tracker(tracker).await;
    }
    if let Some(master) = &subject.master {
        let _ = sheet.master(master).await;
    }
    if let Some(peer) = &subject.peer {
        sheet.peer(peer).await?;
    }
    if let Some(board) = &subject.board {
        let board = lock(board);
        sheet.resources("worker", board.total, status::booked(&board));
    }
    TextEncoder::new()
        .encode_to_string(&sheet.0.gather())
        .map_err(|error| Problem::unavailable(error.to_string()))
}

impl Sheet {
    fn add(&self, name: &str, help: &str, value: f64) {
        self.series(name, help, &[], [(Vec::new(), value)]);
    }

    fn labelled<'a>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (&'a str, f64)>,
    ) {
        self.series(name, help, &[label], values.into_iter().map(|(label, value)| (vec![label], value)));
    }

    /// A name that ends in `_total` is a counter's.
    fn series<'a>(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
        values: impl IntoIterator<Item = (Vec<&'a str>, f64)>,
    ) {
        let (opts, values) = (Opts::new(name, help), values.into_iter());
        let added = match name.ends_with("_total") {
            true => CounterVec::new(opts, labels).and_then(|all| {
                values.for_each(|(labels, value)| all.with_label_values(&labels).inc_by(value));
                self.0.register(Box::new(all))
            }),
            false => GaugeVec::new(opts, labels).and_then(|all| {
                values.for_each(|(labels, value)| all.with_label_values(&labels).set(value));
                self.0.register(Box::new(all))
            }),
        };
        added.expect("each metric has a valid name of its own");
    }

    fn resources(&self, scope: &str, total: Resources, used: Resources) {
        let both =
            |total: u64, used: u64| [("used", used as f64), ("free", total.saturating_sub(used) as f64)];
        self.labelled(
            &format!("strew_{scope}_cores"),
            "Cores for applications.",
            "state",
            both(total.cores.into(), used.cores.into()),
        );
        self.labelled(
            &format!("strew_{scope}_memory_bytes"),
            "Memory for applications.",
            "state",
            both(total.memory, used.memory),
        );
        self.labelled(
            &format!("strew_{scope}_gpus"),
            "GPUs for applications.",
            "state",
            both(total.gpus.into(), used.gpus.into()),
        );
    }

    async fn tracker(&self, tracker: &Leader) -> Result<(), Problem> {
        let (peers, broadcasts, (done, other)) = tracker
            .look(|tracker, now| (tracker.peer_views(), tracker.overviews(now), tracker.ended_counts()))
            .await?;
        let (alive, running) = (peers.iter().filter(|peer| peer.info.alive).count(), || {
            broadcasts.iter().filter(|broadcast| !broadcast.has_ended)
        });
        self.labelled(
            "strew_peers",
            "Nodes that the tracker knows.",
            "state",
            [("alive", alive as f64), ("dead", (peers.len() - alive) as f64)],
        );
        self.add("strew_broadcasts", "Broadcasts under way.", running().count() as f64);
        self.add(
            "strew_broadcast_age_max_seconds",
            "The age of the oldest of them.",
            running().map(|broadcast| broadcast.seconds).fold(0.0, f64::max),
        );
        self.labelled(
            "strew_broadcasts_ended_total",
            "By whether they reached every node.",
            "result",
            [("done", done as f64), ("incomplete", other as f64)],
        );
        self.conditions(tracker).await?;
        let list = tracker.look(|tracker, _| tracker.objects()).await?;
        let cached = Vec::from_iter(
            list.objects.iter().filter(|info| info.holders > 0).map(|info| info.object.key.size as f64),
        );
        self.add(
            "strew_cluster_mirror_objects",
            "Files and blobs that some live node has cached.",
            cached.len() as f64,
        );
        self.add(
            "strew_cluster_mirror_cached_bytes",
            "Their size, each counted once.",
            cached.iter().fold(0.0, |sum, size| sum + size),
        );
        self.labelled(
            "strew_cluster_mirror_bytes_total",
            "What all nodes have received of them, by where it came from.",
            "source",
            [("upstream", list.upstream_bytes as f64), ("peers", list.peer_bytes as f64)],
        );
        Ok(())
    }

    /// The tracker is asked in turns, so that a large cluster does not hold it up.
    async fn conditions(&self, tracker: &Leader) -> Result<(), Problem> {
        let mut sum = Conditions::default();
        let mut next = Some(0);
        while let Some(first) = next {
            let add = move |tracker: &Tracker, now| (tracker.add_conditions(&mut sum, first, now), sum);
            (next, sum) = tracker.look(add).await?;
        }
        self.add(
            "strew_nodes_behind",
            "Nodes that lack a version which they should have.",
            sum.behind.into(),
        );
        self.add(
            "strew_nodes_failing",
            "Nodes that have failed to get one, or have trouble with a disk.",
            sum.failing.into(),
        );
        self.add(
            "strew_nodes_damaged",
            "Nodes on which a delivered version has been found changed or gone.",
            sum.damaged.into(),
        );
        self.add(
            "strew_nodes_behind_age_max_seconds",
            "The longest that a node has been behind.",
            sum.behind_seconds,
        );
        Ok(())
    }

    async fn master(&self, master: &Leader) -> Result<(), Problem> {
        let ((_, workers), apps) = (master.workers().await?, master.apps().await?);
        let of_apps = AppState::ALL
            .map(|state| (state.name(), apps.iter().filter(|app| app.state == state).count() as f64));
        self.labelled(
            "strew_applications",
            "Those that wait or run, and the last 200 that have ended.",
            "state",
            of_apps,
        );
        let states =
            [WorkerState::Alive, WorkerState::Decommissioned, WorkerState::Dead, WorkerState::Unknown];
        let of_workers = states.map(|state| {
            (state.name(), workers.iter().filter(|worker| worker.state == state).count() as f64)
        });
        self.labelled("strew_workers", "Workers that the master knows.", "state", of_workers);
        let mut total = Resources::default();
        let mut used = Resources::default();
        for worker in &workers {
            // What a drained worker runs is in use, and the rest of it is not free.
            total = total.plus(if worker.state == WorkerState::Alive { worker.total } else { worker.used });
            used = used.plus(worker.used);
        }
        self.resources("cluster", total, used);
        Ok(())
    }

    async fn peer(&self, peer: &Monitor) -> Result<(), Problem> {
        let (transfers, usage, quic) =
            (status::look(peer).await?.transfers, peer.usage().await, peer.meters.quic());
        peer.meters
            .collectors()
            .into_iter()
            .for_each(|collector| self.0.register(collector).expect("its name is its own"));
        self.add(
            "strew_fetches",
            "Contents that are being fetched.",
            transfers.iter().filter(|transfer| transfer.fetches.is_some()).count() as f64,
        );
        self.add(
            "strew_leechers",
            "Leechers over all transfers.",
            transfers.iter().map(|transfer| transfer.leechers).sum::<u64>() as f64,
        );
        self.labelled(
            "strew_store_bytes",
            "Whole contents in the store.",
            "place",
            [("dest", usage.dest_bytes as f64), ("cache", usage.cache_bytes as f64)],
        );
        self.add("strew_store_quota_bytes", "The most that the cache may hold.", usage.quota as f64);
        self.add("strew_store_free_bytes", "Room under the dest root.", usage.free_bytes as f64);
        self.add("strew_quic_sent_packets_total", "Packets sent to other peers.", quic.sent_packets as f64);
        self.add(
            "strew_quic_lost_packets_total",
            "Of those, the ones that were lost.",
            quic.lost_packets as f64,
        );
        let trips = quic.round_trips;
        self.add("strew_quic_connections", "Open connections to other peers.", trips.len() as f64);
        let (mean, max) = (
            trips.iter().fold(0.0, |sum, trip| sum + trip) / trips.len().max(1) as f64,
            trips.into_iter().fold(0.0, f64::max),
        );
        self.labelled(
            "strew_quic_round_trip_seconds",
            "Over those connections.",
            "statistic",
            [("mean", mean), ("max", max)],
        );
        Ok(())
    }
}
