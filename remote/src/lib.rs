//! Sends without a cluster. Internal to strew.
//!
//! The sender runs a tracker with throw-away keys, and starts a temporary peer, a guest, on each host. Only how the
//! guests are started differs between ssh and Slurm.
//!
//! | Module | Holds |
//! |---|---|
//! | [`hosts`] | Lists of hosts, as users and other tools write them |
//! | [`launch`] | Starting strew on the hosts, and the lines of text that lead to it |
//! | `messages` | What is said on those lines |
//! | `sender` | The sender's side of that talk |
//! | [`guest`] | A host's side, and all that it does to the dest |
//! | [`path`] | What a dest means on a host |
//! | `network`, `probe` | Which addresses are used |
//! | [`tunnel`] | UDP through a line, for hosts that cannot reach the sender |

pub mod guest;
pub mod hosts;
pub mod launch;
mod messages;
mod network;
pub mod path;
mod probe;
mod sender;
pub mod tunnel;

pub use self::{
    network::Network,
    sender::{Config, Guests, Preparation},
};
