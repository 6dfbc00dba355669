//! Leaves out of a download the files that a target holds already, and can pass on.

use anyhow::Result;
use strew_client::internal::Conversation;
use strew_protocol::{
    control::{Change, VersionInfo},
    spec::BlockSize,
};

use super::Opened;
use crate::cli::{args, commands::dry_run, output, tracker, units};

/// Returns whether any file will be skipped.
pub async fn skip(args: &args::Send, change: &Change, opened: &mut Opened) -> Result<bool> {
    let Some(pinned) = &opened.pinned else { return Ok(false) };
    let ask = async |tracker: &mut Conversation| {
        Ok((dry_run::preview(tracker, change).await?, tracker.versions(Some(&change.dest)).await?))
    };
    let (targets, listed) = tracker::converse(&args.cluster, args.timeout, ask).await?;
    let versions = listed.iter().filter(|version| version.is_on_record).map(|version| &version.info);
    let is_held = |version: &&VersionInfo| {
        let holders = std::collections::BTreeSet::from_iter(version.current.iter().chain(&version.kept));
        version.change.dest == change.dest
            && targets.iter().any(|(name, is_alive)| *is_alive && holders.contains(name))
    };
    let ids = Vec::from_iter(versions.filter(is_held).map(|version| version.seal.id));
    // Hashes hold only for their block size, and one step of that costs less than a download.
    let planned = opened.plan.block_size.bytes();
    let steps = if args.tuning.block_size.is_some() { 0 } else { 1 };
    let fits = |size: BlockSize| size.bytes().ilog2().abs_diff(planned.ilog2()) <= steps;
    let Some((block_size, bytes)) = pinned.known_files.skip_files_of(&ids, fits) else { return Ok(false) };
    opened.plan.block_size = block_size;
    output::note(&format!("The nodes hold {} of it already, which is not downloaded.", units::size(bytes)));
    Ok(true)
}
