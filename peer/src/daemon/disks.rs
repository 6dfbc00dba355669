//! The threads of each disk. Those of one may all hang, and hold up nothing else.

use std::{
    cell::Cell,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use strew_protocol::{Invalid, threads};
use tokio::runtime::{self, Runtime};

use super::Config;
use crate::{
    disk::{
        DiskError, Done, Epoch, Inventory, Job, PerPlace, Place, Store,
        real::{self, RealVolume},
    },
    links::on_disk,
    node::RUNNING_JOBS_MAX,
};

const CACHE_FOLDER: &str = "cache";

thread_local! {
    static MAY_BLOCK: Cell<bool> = const { Cell::new(false) };
}

pub struct Disks {
    pub stores: PerPlace<Arc<Store>>,
    /// The node's jobs have threads of their own, so that they never queue behind blocks.
    for_jobs: PerPlace<Threads>,
    for_blocks: PerPlace<Threads>,
}

/// A runtime that is used only for its blocking threads. They start as they are needed, and end when idle.
struct Threads(Option<Runtime>);

impl Disks {
    pub fn open(config: &Config, update: Option<&Path>) -> Result<(Self, PerPlace<Inventory>), Invalid> {
        let for_jobs = PerPlace::new(|_| Threads::new(RUNNING_JOBS_MAX));
        let for_blocks = PerPlace::new(|_| Threads::new(threads::for_disks()));
        let open = |place: Place, root: PathBuf| {
            let disk = for_blocks[place].handle();
            let close = move |file| {
                if !MAY_BLOCK.get() && runtime::Handle::try_current().is_ok() {
                    disk.spawn_blocking(move || drop(file));
                }
            };
            let root = absolute(root)
                .map_err(|error| Invalid(format!("cannot find the working folder: {error}")))?;
            let mut store = Store::new(
                place,
                Box::new(RealVolume::new(root, Box::new(close))),
                config.mode.is_permanent(),
            );
            MAY_BLOCK.set(true);
            let inventory = match update.filter(|_| place == Place::Dest) {
                // What cannot be read is of no use, and no more than that.
                Some(path) => store.load_for_update(real::open_input(path).ok().map(Arc::new)),
                None => store.load(),
            };
            MAY_BLOCK.set(false);
            Ok::<_, Invalid>((Arc::new(store), inventory.map_err(|error| Invalid(error.to_string()))?))
        };
        let (dest_store, dest_inventory) = open(Place::Dest, config.dest_root.clone())?;
        let (cache_store, cache_inventory) = open(Place::Cache, config.data_dir.join(CACHE_FOLDER))?;
        let disks = Self { stores: PerPlace { dest: dest_store, cache: cache_store }, for_jobs, for_blocks };
        Ok((disks, PerPlace { dest: dest_inventory, cache: cache_inventory }))
    }

    pub fn run(
        &self,
        place: Place,
        epoch: Epoch,
        job: Job,
    ) -> impl Future<Output = Result<Done, DiskError>> + use<> {
        let disk = self.for_jobs[place].handle();
        let store = self.stores[place].clone();
        async move { on_disk(&disk, move || store.run(epoch, job)).await }
    }

    /// Where blocks are read, hashed and written.
    pub fn block_threads(&self, place: Place) -> runtime::Handle {
        self.for_blocks[place].handle()
    }
}

/// Symlinks in it stay, since users may point one at another folder while the daemon runs.
fn absolute(path: PathBuf) -> io::Result<PathBuf> {
    Ok(std::path::absolute(path)?.components().collect())
}

impl Threads {
    fn new(count_max: usize) -> Self {
        let mut builder = runtime::Builder::new_current_thread();
        builder.max_blocking_threads(count_max).thread_name("disk").on_thread_start(|| MAY_BLOCK.set(true));
        Self(Some(builder.build().expect("a runtime without drivers takes nothing from the system")))
    }

    fn handle(&self) -> runtime::Handle {
        self.0.as_ref().expect("it is taken only on drop").handle().clone()
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
