//! What a send, a switch and a removal have in common: whom they are for, and how each node fared.

use strew_protocol::{
    control::TargetState,
    history,
    name::{self, Name},
    selector::Selector,
};

use crate::{Error, ErrorKind, variables::parse_selector};

/// How one target fared.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Delivery {
    /// The node's name.
    pub name: String,
    /// Why it has not carried out the change. `None` means that it has, durably, or that `replaced_by` is set.
    pub error: Option<String>,
    /// The change that began after this one, and has taken its place at the dest on this node.
    pub replaced_by: Option<String>,
    /// The number of the version that the change has for this node. A removal has none.
    pub version: Option<u64>,
}

/// As the caller has written them.
pub struct Targets {
    to: String,
    pub exceptions: Vec<String>,
    pub message: Option<String>,
    pub allows_partial: bool,
}

impl Targets {
    pub fn new(to: String) -> Self {
        Self { to, exceptions: Vec::new(), message: None, allows_partial: false }
    }

    pub fn selector(&self) -> Result<Selector, Error> {
        let exceptions =
            self.exceptions.iter().map(|text| parse_selector(text)).collect::<Result<Vec<_>, _>>()?;
        parse_selector(&self.to)?.except(exceptions).map_err(Error::usage)
    }

    pub fn checked_message(&self) -> Result<Option<String>, Error> {
        self.message.as_deref().map(history::parse_message).transpose().map_err(Error::usage)
    }
}

/// Each node comes with its state and its version. `failure` starts an error, and the names follow it.
pub fn check_deliveries(
    failure: &str,
    nodes: &[(&Name, &TargetState, Option<u64>)],
    allows_partial: bool,
) -> Result<Vec<Delivery>, Error> {
    let error = |state: &TargetState| match state {
        TargetState::Delivered | TargetState::Replaced(_) => None,
        TargetState::Failed(why) => Some(why.clone()),
        _ => Some("the node is down".into()),
    };
    let failed = Vec::from_iter(nodes.iter().filter_map(|&(name, state, _)| Some((name, error(state)?))));
    let is_partial = failed.len() < nodes.len();
    if let Some((first, why)) = failed.first().filter(|_| !(is_partial && allows_partial)) {
        let names = name::fold(failed.iter().map(|&(name, _)| name));
        let kind = if is_partial { ErrorKind::Partial } else { ErrorKind::Other };
        return Err(Error::new(kind, format!("{failure} {names}; on {first}: {why}")));
    }
    let delivery = |&(name, state, version): &(&Name, &TargetState, Option<u64>)| Delivery {
        name: name.to_string(),
        error: error(state),
        replaced_by: state.replaced_by().map(String::from),
        version,
    };
    Ok(nodes.iter().map(delivery).collect())
}
