//! A web UI that holds tabs, which hold pages. It knows nothing about what they show.
//!
//! The `strew` crate exports the part that is stable. [`server`] is internal to strew.

mod guard;
mod layout;
mod request;
mod routes;
pub mod server;
mod tab;

use std::sync::{Arc, PoisonError, RwLock};

pub use self::{
    request::{Problem, Request},
    tab::Tab,
};

/// Paths that the server answers by itself.
const RESERVED: [&str; 6] = ["static", "strew", "login", "metrics", "healthz", "readyz"];

/// A running web UI. Clones share their tabs.
#[derive(Clone)]
pub struct Ui {
    url: String,
    tabs: Arc<RwLock<Vec<Arc<Tab>>>>,
}

/// A tab's name is taken, or is not made of letters, digits, `-` and `_`.
#[derive(Debug, thiserror::Error)]
#[error("the tab name {0:?} is taken, or is not made of letters, digits, - and _")]
pub struct AttachError(String);

impl Ui {
    /// Where a browser on this machine finds it. It ends in `/`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Serves the tab from now on, after those that are attached already.
    pub fn attach(&self, tab: Tab) -> Result<(), AttachError> {
        let mut tabs = self.tabs.write().unwrap_or_else(PoisonError::into_inner);
        let name = tab.name.as_str();
        tabs.retain(|other| !(other.gives_way && other.name == name));
        let is_taken = RESERVED.contains(&name) || tabs.iter().any(|other| other.name == name);
        if is_taken || name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        {
            return Err(AttachError(tab.name));
        }
        tabs.push(tab.into());
        Ok(())
    }

    /// From now on, all of the tab's paths give 404. Returns whether it was attached.
    pub fn detach(&self, name: &str) -> bool {
        let mut tabs = self.tabs.write().unwrap_or_else(PoisonError::into_inner);
        tabs.iter().position(|tab| tab.name == name).map(|position| tabs.remove(position)).is_some()
    }

    fn tabs(&self) -> Vec<Arc<Tab>> {
        self.tabs.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tab_that_gives_way_loses_its_name() {
        let ui = Ui { url: String::new(), tabs: Arc::default() };
        ui.attach(server::giving_way(Tab::new("history", "Built in"))).unwrap();
        ui.attach(Tab::new("history", "From outside")).unwrap();
        assert!(ui.attach(Tab::new("history", "Another")).is_err());
        assert_eq!(Vec::from_iter(ui.tabs().iter().map(|tab| tab.title.clone())), ["From outside"]);
    }
}
