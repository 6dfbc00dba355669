//! Searches of a map by the folders in its dests.

use std::{collections::BTreeMap, ops::Bound};

use strew_protocol::dest::Dest;

/// The keys that `dest` lies inside, and then those that lie inside it.
pub fn nesting_with<'a, T>(map: &'a BTreeMap<Dest, T>, dest: &'a Dest) -> impl Iterator<Item = &'a Dest> {
    let path = dest.as_str();
    let outer = path.match_indices('/').filter_map(|(end, _)| map.get_key_value(&path[..end]));
    let folder = format!("{path}/");
    let from_folder = map.range::<str, _>((Bound::Included(folder.as_str()), Bound::Unbounded));
    let inner = from_folder.take_while(|(other, _)| other.is_inside(dest));
    outer.chain(inner).map(|(other, _)| other)
}

/// The keys beyond `after` whose text starts with that of `prefix`.
pub fn starting_with<'a, T>(
    map: &'a BTreeMap<Dest, T>,
    prefix: Option<&'a Dest>,
    after: Option<&Dest>,
) -> impl Iterator<Item = &'a Dest> + use<'a, T> {
    let prefix = prefix.map_or("", Dest::as_str);
    let start = match after {
        Some(after) if after.as_str() >= prefix => Bound::Excluded(after.as_str()),
        _ => Bound::Included(prefix),
    };
    let dests = map.range::<str, _>((start, Bound::Unbounded)).map(|(dest, _)| dest);
    dests.take_while(move |dest| dest.as_str().starts_with(prefix))
}
