pub mod daemons;
pub mod demo;
pub mod get;
pub mod lists;
mod report;
pub mod send;
pub mod sim;
