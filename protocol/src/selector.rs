//! Which nodes a change is for.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::{
    Invalid,
    control::Profile,
    invalid,
    name::{self, Expander, NAMES_MAX, Name},
};

/// Starts the key of each label that stands for an exception.
const EXCEPTION_KEY: &str = "strew.except.";

/// A node must have one of the names, if any are given, and one of the values of each label, and no exception may
/// select it. The default selects all nodes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Encoded", into = "Encoded")]
pub struct Selector {
    pub names: BTreeSet<Name>,
    pub labels: BTreeMap<Name, BTreeSet<Name>>,
    /// They have none of their own.
    pub exceptions: Vec<Selector>,
}

/// A selector on the wire and on disk, where version 1 has no place for exceptions. So the names of exception N are
/// the values of the label `strew.except.N`, and its label KEY is `strew.except.N/KEY`. No node has such labels, so a
/// tracker that knows nothing of them selects nobody, and never a node that was to be spared.
#[derive(Serialize, Deserialize)]
struct Encoded {
    names: BTreeSet<Name>,
    labels: BTreeMap<Name, BTreeSet<Name>>,
}

impl Selector {
    pub fn of_names(names: impl IntoIterator<Item = Name>) -> Self {
        Self { names: names.into_iter().collect(), ..Self::default() }
    }

    /// Leaves out the nodes that any of `exceptions` selects.
    pub fn except(mut self, exceptions: impl IntoIterator<Item = Self>) -> Result<Self, Invalid> {
        for exception in exceptions {
            assert!(exception.exceptions.is_empty(), "an exception has none of its own");
            if exception == Self::default() {
                invalid!("--except all would leave no node");
            }
            for key in exception.labels.keys() {
                if exception_key(self.exceptions.len(), Some(key)).is_err() {
                    invalid!("the label {key} is too long for --except");
                }
            }
            self.exceptions.push(exception);
        }
        Ok(self)
    }

    /// Every name that it mentions, in its exceptions too.
    pub fn all_names(&self) -> impl Iterator<Item = &Name> {
        self.names.iter().chain(self.exceptions.iter().flat_map(|exception| &exception.names))
    }

    /// A node's zone counts as its label `zone`, unless it has such a label.
    pub fn selects(&self, node: &Profile) -> bool {
        let value =
            |key: &Name| node.labels.get(key).or(node.zone.as_ref().filter(|_| key.as_str() == "zone"));
        let has = |(key, values): (_, &BTreeSet<_>)| value(key).is_some_and(|v| values.contains(v));
        (self.names.is_empty() || self.names.contains(&node.name))
            && self.labels.iter().all(has)
            && !self.exceptions.iter().any(|exception| exception.selects(node))
    }

    /// Reads a file's text: items on lines of their own, with comments after `#`.
    pub fn from_lines(text: &str) -> Result<Self, Invalid> {
        let mut parser = Parser::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let line = line.split('#').next().unwrap_or_default();
            parser.add_list(line).map_err(|error| Invalid(format!("line {number}: {error}")))?;
        }
        parser.finish()
    }
}

impl FromStr for Selector {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut parser = Parser::new();
        parser.add_list(text)?;
        parser.finish()
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = Vec::from_iter((!self.names.is_empty()).then(|| name::fold(&self.names)));
        for (key, values) in &self.labels {
            items.extend(values.iter().map(|value| format!("{key}={value}")));
        }
        let mut text = if items.is_empty() { "all".into() } else { items.join(",") };
        for exception in &self.exceptions {
            text += &format!(" except {exception}");
        }
        f.pad(&text)
    }
}

impl From<Selector> for Encoded {
    fn from(Selector { names, mut labels, exceptions }: Selector) -> Self {
        for (number, exception) in exceptions.into_iter().enumerate() {
            let key_for = |key| exception_key(number, key).expect("`except` has checked its length");
            if !exception.names.is_empty() {
                labels.insert(key_for(None), exception.names);
            }
            labels.extend(exception.labels.iter().map(|(key, values)| (key_for(Some(key)), values.clone())));
        }
        Self { names, labels }
    }
}

impl From<Encoded> for Selector {
    fn from(encoded: Encoded) -> Self {
        let mut labels = BTreeMap::new();
        let mut exceptions = BTreeMap::<usize, Self>::new();
        for (key, values) in encoded.labels {
            match parse_exception_key(&key).filter(|_| !values.is_empty()) {
                Some((number, None)) => exceptions.entry(number).or_default().names = values,
                Some((number, Some(key))) => {
                    exceptions.entry(number).or_default().labels.insert(key, values);
                }
                None => {
                    labels.insert(key, values);
                }
            }
        }
        Self { names: encoded.names, labels, exceptions: exceptions.into_values().collect() }
    }
}

fn exception_key(number: usize, label: Option<&Name>) -> Result<Name, Invalid> {
    let label = label.map(|key| format!("/{key}")).unwrap_or_default();
    format!("{EXCEPTION_KEY}{number}{label}").try_into()
}

fn parse_exception_key(key: &Name) -> Option<(usize, Option<Name>)> {
    let rest = key.as_str().strip_prefix(EXCEPTION_KEY)?;
    match rest.split_once('/') {
        Some((number, label)) => Some((number.parse().ok()?, Some(label.parse().ok()?))),
        None => Some((rest.parse().ok()?, None)),
    }
}

struct Parser {
    selector: Selector,
    all: bool,
    expander: Expander,
    label_count: usize,
}

impl Parser {
    fn new() -> Self {
        Self { selector: Selector::default(), all: false, expander: Expander::new(NAMES_MAX), label_count: 0 }
    }

    fn add_list(&mut self, list: &str) -> Result<(), Invalid> {
        for item in name::split_list(list) {
            match item {
                "all" => self.all = true,
                item if item.contains('=') => {
                    let (key, value) = name::parse_label(item)?;
                    let is_new = self.selector.labels.entry(key).or_default().insert(value);
                    self.label_count += usize::from(is_new);
                }
                item => self.selector.names.extend(self.expander.expand(item)?),
            }
            if self.selector.names.len().max(self.label_count) > NAMES_MAX {
                invalid!("a selector has at most {NAMES_MAX} names, and as many labels");
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<Selector, Invalid> {
        match (self.all, self.selector == Selector::default()) {
            (false, true) => invalid!("the selector is empty; give names, labels or `all`"),
            (true, false) => invalid!("`all` stands alone in a selector"),
            _ => Ok(self.selector),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(selector: &str) -> String {
        selected_by(&selector.parse().unwrap())
    }

    fn selected_by(selector: &Selector) -> String {
        let nodes = [("a1", "gpu", "x"), ("a2", "gpu", "y"), ("a3", "cpu", "x"), ("b", "io", "y")];
        let profiles = nodes.map(|(name, pool, zone)| Profile {
            name: name.parse().unwrap(),
            zone: Some(zone.parse().unwrap()),
            labels: [("pool".parse().unwrap(), pool.parse().unwrap())].into(),
        });
        name::fold(profiles.iter().filter(|node| selector.selects(node)).map(|node| &node.name))
    }

    #[test]
    fn names_and_values_add_up_and_labels_narrow() {
        assert_eq!(selected("all"), "a[1-3],b");
        assert_eq!(selected("a[1,3], b"), "a[1,3],b");
        assert_eq!(selected("pool=gpu,pool=io"), "a[1-2],b");
        assert_eq!(selected("pool=gpu,zone=y"), "a2");
        assert_eq!(selected("a[2-3],pool=gpu"), "a2");
        assert_eq!(selected("rack=1"), "");
    }

    #[test]
    fn exceptions_survive_the_wire_and_select_nobody_where_they_are_unknown() {
        let exceptions = ["a1", "pool=gpu,zone=y"].map(|text| text.parse().unwrap());
        let selector = Selector::default().except(exceptions).unwrap();
        assert_eq!(selected_by(&selector), "a3,b");
        let bytes = crate::frame::encode(&selector);
        assert_eq!(crate::frame::decode::<Selector>(&bytes).unwrap(), selector);
        let Encoded { names, labels } = crate::frame::decode(&bytes).unwrap();
        assert_eq!(selected_by(&Selector { names, labels, exceptions: Vec::new() }), "");
    }

    #[test]
    fn nothing_never_means_everything() {
        for bad in ["", " , ", "''", "pool=", "=gpu", "all,a1"] {
            assert!(bad.parse::<Selector>().is_err(), "{bad:?}");
        }
        assert!(Selector::from_lines("# nobody\n\n").is_err());
    }

    #[test]
    fn a_large_selector_parses_and_a_larger_one_does_not() {
        let large: Selector = "gpu-node-[000001-199999].rack.datacenter.example.com".parse().unwrap();
        assert_eq!(large.names.len(), 199_999);
        let labels: String = (0..=NAMES_MAX).map(|number| format!("rack={number}\n")).collect();
        assert!(Selector::from_lines(&labels).unwrap_err().0.contains("as many labels"));
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let text = "\u{feff}a1\r\n\r\n # spare\r\n \"b\" # the last\r\n";
        assert_eq!(Selector::from_lines(text), "a1,b".parse());
    }
}
