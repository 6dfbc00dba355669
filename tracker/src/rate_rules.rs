//! The limits that admins have set. They are kept by selector, so that they also hold for nodes that join later.

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid,
    control::{Profile, RateChange, Rates},
    invalid,
    selector::Selector,
};

use crate::outbox::{Outbox, Record, RecordKey};

const RULES_MAX: usize = 4096;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RateRule {
    pub number: u64,
    selector: Selector,
    change: RateChange,
}

/// The oldest first.
pub struct RateRules(Vec<RateRule>);

impl RateRules {
    pub fn new(mut rules: Vec<RateRule>) -> Self {
        rules.sort_by_key(|rule| rule.number);
        Self(rules)
    }

    pub fn rates_of(&self, node: &Profile) -> Rates {
        let own = self.0.iter().filter(|rule| rule.selector.selects(node));
        own.fold(Rates::default(), |rates, rule| rates.changed(rule.change))
    }

    /// Drops the rules that no longer decide anything.
    pub fn add(&mut self, selector: Selector, change: RateChange, out: &mut Outbox) -> Result<(), Invalid> {
        let is_replaced = |old: &RateRule| {
            (selector == old.selector || selector == Selector::default())
                && (old.change.upload.is_none() || change.upload.is_some())
                && (old.change.download.is_none() || change.download.is_some())
        };
        if self.0.len() >= RULES_MAX && !self.0.iter().any(is_replaced) {
            invalid!("{RULES_MAX} limits are set already; `strew limit all` with both flags replaces them");
        }
        let number = self.0.last().map_or(0, |last| last.number + 1);
        let replaced = Vec::from_iter(self.0.extract_if(.., |old| is_replaced(old)));
        let rule = RateRule { number, selector, change };
        out.save(Record::RateRule(rule.clone()));
        self.0.push(rule);
        for old in replaced {
            out.erase(RecordKey::RateRule(old.number));
        }
        Ok(())
    }
}
