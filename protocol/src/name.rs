//! Node names, zones and labels, and the ranges that names fold into.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Invalid, invalid};

/// The most names that ranges may expand to, and the most nodes that a tracker remembers.
pub const NAMES_MAX: usize = 200_000;

/// The longest host name.
const BYTES_MAX: usize = 253;

/// A node name, a zone, or one half of a label: text that a selector can refer to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        if text.is_empty() || text.len() > BYTES_MAX {
            invalid!("a name has 1 to {BYTES_MAX} bytes, not {}", text.len());
        }
        let reserved = |c: &char| c.is_control() || c.is_whitespace() || ",=[]@#".contains(*c);
        if let Some(c) = text.chars().find(reserved) {
            invalid!("the name {text:?} holds {c:?}, which a selector could not refer to");
        }
        Ok(Self(text))
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Reads `K=V`.
pub fn parse_label(text: &str) -> Result<(Name, Name), Invalid> {
    match text.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, value)) if !key.is_empty() && !value.is_empty() => Ok((key.parse()?, value.parse()?)),
        _ => invalid!("{text:?} is not a label; write KEY=VALUE, as in pool=gpu"),
    }
}

/// The items of a comma list, without their spaces and quotes. A range may hold commas.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut in_range = false;
    let separates = move |c| {
        in_range = c == '[' || in_range && c != ']';
        c == ',' && !in_range
    };
    list.split(separates)
        .map(|item| item.trim().trim_matches(['"', '\'']).trim())
        .filter(|item| !item.is_empty())
}

/// Expands `gpu[001-064,070]`. A name may hold several ranges.
pub fn expand(pattern: &str) -> Result<Vec<Name>, Invalid> {
    if pattern.matches('[').count() > BYTES_MAX {
        invalid!("a name has at most {BYTES_MAX} bytes");
    }
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((text, after)) = rest.split_once('[') {
        let Some((list, after)) = after.split_once(']') else {
            invalid!("{pattern:?} has a [ without a ]");
        };
        let numbers = numbers(list, NAMES_MAX / names.len())
            .map_err(|Invalid(problem)| Invalid(format!("{pattern:?} {problem}")))?;
        let extend = |name: String| numbers.iter().map(move |n| format!("{name}{text}{n}"));
        names = names.into_iter().flat_map(extend).collect();
        rest = after;
    }
    names.into_iter().map(|name| (name + rest).try_into()).collect()
}

fn numbers(list: &str, count_max: usize) -> Result<Vec<String>, Invalid> {
    let mut numbers = Vec::new();
    for item in list.split(',') {
        let (from, to) = item.split_once('-').unwrap_or((item, item));
        let width = from.trim().len().min(BYTES_MAX);
        let (Ok(first), Ok(last)) = (from.trim().parse::<u64>(), to.trim().parse::<u64>()) else {
            invalid!("has {item:?} where a number or a range such as 01-16 belongs");
        };
        if last < first {
            invalid!("has a range that runs backwards");
        }
        if last - first >= (count_max - numbers.len()) as u64 {
            invalid!("gives more than {NAMES_MAX} names");
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

/// Folds names into ranges that [`expand`] reads back.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    let mut groups: BTreeMap<(&str, Option<&str>), Vec<&str>> = BTreeMap::new();
    for Name(name) in names {
        let end = name.trim_end_matches(|c: char| !c.is_ascii_digit()).len();
        let start = name[..end].trim_end_matches(|c: char| c.is_ascii_digit()).len();
        match name[start..end].parse::<u32>() {
            Ok(_) => groups.entry((&name[..start], Some(&name[end..]))).or_default(),
            Err(_) => groups.entry((name, None)).or_default(),
        }
        .push(&name[start..end]);
    }
    let fold_group = |((prefix, suffix), mut numbers): ((&str, Option<&str>), Vec<&str>)| {
        numbers.sort_by_key(|digits| (digits.len(), *digits));
        numbers.dedup();
        match (suffix, &numbers[..]) {
            (None, _) => prefix.to_owned(),
            (Some(suffix), [only]) => format!("{prefix}{only}{suffix}"),
            (Some(suffix), _) => format!("{prefix}[{}]{suffix}", ranges(&numbers)),
        }
    };
    groups.into_iter().map(fold_group).collect::<Vec<_>>().join(",")
}

fn ranges(numbers: &[&str]) -> String {
    let follows = |a: &&str, b: &&str| {
        a.parse::<u64>().is_ok_and(|n| format!("{:0width$}", n + 1, width = a.len()) == *b)
    };
    let range = |run: &[&str]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.concat(),
    };
    numbers.chunk_by(follows).map(range).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_undoes_expanding() {
        for pattern in ["gpu[001-064,070]", "h[8-12]", "n[1-3].ib", "plain", "x7", "a[9,010]"] {
            assert_eq!(fold(&expand(pattern).unwrap()), pattern);
        }
        assert_eq!(fold(&expand("r[1-2]n[1-2]").unwrap()), "r1n[1-2],r2n[1-2]");
    }

    #[test]
    fn bad_ranges_are_refused() {
        let huge = ["a[0-18446744073709551615]", "a[1-999]b[1-999]"];
        for bad in ["a[", "a]", "a[]", "a[3-1]", "a[x]", "a[1-]", "a b"].iter().chain(&huge) {
            assert!(expand(bad).is_err(), "{bad}");
        }
    }
}
