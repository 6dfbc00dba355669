//! What `--torchrun` adds to a launch. It is all variables and GPUs, so any worker can carry it out.

use crate::{app::Part, messages::Launch};

/// One worker's part in a gang.
pub struct Group {
    /// Among the gang's workers, in the order of their ranks.
    pub rank: usize,
    pub count: usize,
    /// Those of each of its ranks, in their order.
    pub gpus: Vec<Vec<String>>,
}

pub fn adapt(launch: &mut Launch, group: &Group, retries: u32) {
    let Part::Rank(rank) = launch.id.part else { return };
    // torch takes device number LOCAL_RANK, so the first GPU of each rank comes before the second of any.
    let rounds = 0..launch.gpus.len();
    launch.gpus =
        rounds.flat_map(|round| group.gpus.iter().filter_map(move |own| own.get(round))).cloned().collect();
    let variables = [
        ("GROUP_RANK", group.rank.to_string()),
        ("GROUP_WORLD_SIZE", group.count.to_string()),
        ("ROLE_NAME", "default".into()),
        ("ROLE_RANK", rank.to_string()),
        ("ROLE_WORLD_SIZE", launch.world_size.to_string()),
        ("TORCHELASTIC_RUN_ID", launch.id.app.to_string()),
        ("TORCHELASTIC_RESTART_COUNT", (launch.id.attempt - 1).to_string()),
        ("TORCHELASTIC_MAX_RESTARTS", retries.to_string()),
        // No agent runs, so rank 0 hosts the store.
        ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()),
    ];
    // The user's own come later, and win.
    launch.env.splice(..0, variables.map(|(name, value)| (name.to_owned(), value)));
}
