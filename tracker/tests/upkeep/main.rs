//! Drives the pure `Tracker` through what happens between sends.

mod catching_up;
mod damage;
mod finds;
mod lists;
mod removal;
mod world;
