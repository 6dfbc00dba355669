//! Whole clusters. `STREW_SEEDS=FIRST..END` runs other seeds, and a single seed prints its trace.

use std::{
    ops::Range,
    panic,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use strew_simulator::whole::{self, Tally};

const SEEDS: Range<u64> = 0..300;
/// The run stops once this many have failed.
const FAILURES_MAX: usize = 12;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("STREW_SEEDS") else { return SEEDS };
    match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().unwrap()..text.parse::<u64>().unwrap() + 1,
    }
}

/// Fails unless each seed keeps its promises.
fn run_seeds(run: fn(u64, bool) -> Result<Tally, String>) -> Tally {
    let seeds = seeds();
    let traces = seeds.end - seeds.start == 1;
    let next = AtomicU64::new(seeds.start);
    let failures = Mutex::new(Vec::new());
    let total = Mutex::new(Tally::new());
    let work = || {
        while failures.lock().unwrap().len() < FAILURES_MAX {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= seeds.end {
                return;
            }
            match panic::catch_unwind(|| run(seed, traces)).unwrap_or(Err("it has panicked".into())) {
                Ok(tally) => {
                    for (what, count) in tally {
                        *total.lock().unwrap().entry(what).or_default() += count;
                    }
                }
                Err(why) => failures.lock().unwrap().push((seed, why)),
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let total = total.into_inner().unwrap();
    let mut failures = failures.into_inner().unwrap();
    failures.sort();
    println!("{total:?}");
    for (seed, why) in &failures {
        println!("seed {seed}: {why}");
    }
    assert!(failures.is_empty());
    total
}

#[test]
fn whole_clusters_keep_their_promises() {
    let total = run_seeds(whole::run);
    // A run in which nothing gets anywhere would keep every promise too.
    for what in [
        "acknowledgements",
        "overtaken changes",
        "gets",
        "gets of one file",
        "differences",
        "losses of power",
    ] {
        assert!(seeds() != SEEDS || total[what] >= 30, "{what}");
    }
}

#[test]
fn the_mirror_keeps_its_promises() {
    let total = run_seeds(whole::run_mirror);
    if seeds() == SEEDS {
        for what in ["objects read", "feeds taken over", "objects that could not be had", "lying upstreams"] {
            assert!(total[what] >= 20, "{what}");
        }
        // Some disk work takes seconds even then, and the lease may move meanwhile.
        let (cost, size) =
            (total["bytes that the last pull has cost the upstream"], total["bytes that the last pull has"]);
        assert!(cost < size + size / 20, "{cost} for {size}");
    }
}

/// One program reads its file while the disk fills under another's fetch of the same tree.
#[test]
fn a_part_that_is_lent_outlasts_its_fetch() {
    whole::run(36462, false).unwrap();
}

/// After a restore, a repair is ordered by an old change, and then an unfinished send that the node had overtaken.
#[test]
fn a_repair_keeps_the_place_of_its_copy_in_the_order_of_changes() {
    whole::run(58716, false).unwrap();
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in 0..5 {
        assert_eq!(whole::run(seed, false), whole::run(seed, false));
    }
}
