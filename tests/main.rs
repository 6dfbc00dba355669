//! The whole product: real processes, and real QUIC on loopback.

mod bad_input;
mod browser;
mod cluster;
mod commands;
mod deploy;
mod disk;
mod doctor;
mod errands;
mod failover;
mod faults;
mod formats;
mod get;
mod library;
mod network;
mod power;
mod samples;
mod samples_deploy;
mod security;
mod send;
mod servers;
mod sim;
mod ssh;
mod trees;
mod urls;
mod versions;
mod web;
