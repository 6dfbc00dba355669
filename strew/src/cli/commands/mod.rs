pub mod daemons;
pub mod demo;
mod dry_run;
pub mod errands;
pub mod get;
pub mod lists;
mod report;
pub mod send;
pub mod sim;
