//! Node names, zones and labels, and the ranges that names fold into.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::RangeInclusive,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::{Invalid, invalid};

/// The most names that ranges may expand to, and the most nodes that a tracker remembers.
pub const NAMES_MAX: usize = 200_000;

/// The ranges of one list may overlap, but not so often that expanding them takes long.
const EXPANDED_MAX: usize = 5 * NAMES_MAX;

/// The longest host name.
const BYTES_MAX: usize = 253;
const QUOTED_CHARS_MAX: usize = 100;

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
        _ => invalid!("{:?} is not a label; write KEY=VALUE, as in pool=gpu", excerpt(text)),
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
    Expander::new(NAMES_MAX).expand(pattern)
}

/// Undoes [`fold`].
pub fn expand_list(list: &str) -> Result<BTreeSet<Name>, Invalid> {
    let mut expander = Expander::new(NAMES_MAX);
    let mut names = BTreeSet::new();
    for pattern in split_list(list) {
        names.extend(expander.expand(pattern)?);
    }
    Ok(names)
}

/// Expands the patterns of one list. Each is measured first, so what is past a limit costs nothing.
pub struct Expander {
    /// For one pattern.
    names_max: usize,
    /// From all ranges so far, repeats included.
    expanded: usize,
}

/// The numbers between one pair of brackets, and the text before them.
struct Part<'a> {
    text: &'a str,
    ranges: Vec<Range>,
}

struct Range {
    numbers: RangeInclusive<u64>,
    step: usize,
    /// Zeros fill a number up to this many digits.
    width: usize,
}

impl Expander {
    pub fn new(names_max: usize) -> Self {
        Self { names_max, expanded: 0 }
    }

    pub fn expand(&mut self, pattern: &str) -> Result<Vec<Name>, Invalid> {
        let (parts, end) =
            self.parse(pattern).map_err(|problem| Invalid(format!("{:?} {problem}", excerpt(pattern))))?;
        let mut names = vec![String::new()];
        for Part { text, ranges } in parts {
            let mut longer = Vec::new();
            for name in &names {
                for Range { numbers, step, width } in &ranges {
                    longer.extend(
                        numbers.clone().step_by(*step).map(|number| format!("{name}{text}{number:0width$}")),
                    );
                }
            }
            names = longer;
        }
        names.into_iter().map(|name| (name + end).try_into()).collect()
    }

    /// Returns the parts, and the text after the last. An error goes on from the pattern.
    fn parse<'a>(&mut self, pattern: &'a str) -> Result<(Vec<Part<'a>>, &'a str), Invalid> {
        let mut parts = Vec::new();
        let mut count = 1;
        let mut longest = 0;
        let mut rest = pattern;
        while longest <= BYTES_MAX
            && let Some((text, after)) = rest.split_once('[')
        {
            let Some((list, after)) = after.split_once(']') else { invalid!("has a [ without a ]") };
            let mut ranges = Vec::new();
            let mut numbers = 0_usize;
            for item in list.split(',') {
                let range = Range::parse(item)?;
                numbers = numbers.saturating_add(range.count());
                if numbers > self.names_max / count {
                    invalid!("gives more than {} names", self.names_max);
                }
                ranges.push(range);
            }
            count *= numbers;
            longest += text.len() + ranges.iter().map(Range::digits_max).max().unwrap_or(0);
            parts.push(Part { text, ranges });
            rest = after;
        }
        if longest + rest.len() > BYTES_MAX {
            invalid!("is too long; a name has 1 to {BYTES_MAX} bytes");
        }
        if count > 1 {
            self.expanded += count;
        }
        if self.expanded > EXPANDED_MAX {
            invalid!("brings the list's ranges to more than {EXPANDED_MAX} names, counting repeats");
        }
        Ok((parts, rest))
    }
}

impl Range {
    /// A step follows as in ClusterShell's `1-9/2`, or in Ansible's `1:9:2`.
    fn parse(item: &str) -> Result<Self, Invalid> {
        let (from, rest) = item.split_once(['-', ':']).unwrap_or((item, item));
        let (to, step) = rest.split_once(['/', ':']).unwrap_or((rest, "1"));
        let (Ok(first), Ok(last), Ok(step @ 1..)) =
            (from.trim().parse::<u64>(), to.trim().parse::<u64>(), step.trim().parse::<usize>())
        else {
            invalid!("has {:?} where a number or a range such as 01-16 belongs", excerpt(item));
        };
        if last < first {
            invalid!("has a range that runs backwards");
        }
        Ok(Self { numbers: first..=last, step, width: from.trim().len() })
    }

    fn has(&self, digits: &str) -> bool {
        digits.parse().is_ok_and(|number: u64| {
            self.numbers.contains(&number)
                && (number - self.numbers.start()).is_multiple_of(self.step as u64)
                && digits.len() == self.width.max(number.to_string().len())
        })
    }

    fn count(&self) -> usize {
        self.numbers.size_hint().0.div_ceil(self.step)
    }

    fn digits_max(&self) -> usize {
        self.width.max(self.numbers.end().to_string().len())
    }
}

/// As much of a list's item as an error should quote.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS_MAX) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// The end of an error that suggests a known name, if one differs from the unknown one only in case or in its domain.
pub fn suggestion<'a>(unknown: &Name, mut known: impl Iterator<Item = &'a Name>) -> Option<String> {
    fn host(name: &Name) -> &str {
        name.0.split('.').next().unwrap_or_default()
    }
    let near = known.find(|name| host(name).eq_ignore_ascii_case(host(unknown)))?;
    Some(format!("did you mean {near}? A selector takes a node's whole name"))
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

/// Whether a folded list has this name. It expands nothing, and reads only the first range of an item.
pub fn is_in_fold(list: &str, name: &str) -> bool {
    let has_name = |item: &str| {
        let (prefix, rest) = item.split_once('[')?;
        let (ranges, suffix) = rest.split_once(']')?;
        let digits = name.strip_prefix(prefix)?.strip_suffix(suffix)?;
        Some(ranges.split(',').flat_map(Range::parse).any(|range| range.has(digits)))
    };
    split_list(list).any(|item| has_name(item).unwrap_or(item == name))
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
    fn ranges_may_have_steps() {
        for pattern in ["n[01-08/3]", "n[01:08:3]", "n[01-08:3]", "n[01:04:3,07:07]"] {
            assert_eq!(fold(&expand(pattern).unwrap()), "n[01,04,07]");
        }
    }

    #[test]
    fn the_limits_are_exact() {
        let stem = "x".repeat(BYTES_MAX - 2);
        assert_eq!(expand(&format!("{stem}[1-99]")).unwrap().len(), 99);
        for long in [format!("{stem}[1-100]"), format!("{stem}[001]"), format!("a[{}1]", "0".repeat(70_000))]
        {
            let Invalid(why) = expand(&long).unwrap_err();
            assert!(why.contains("is too long") && why.len() < 200, "{why}");
        }
        assert_eq!(expand("a[1-400]b[1-250,251-500]").unwrap().len(), NAMES_MAX);
        assert!(expand("a[1-400]b[1-250,251-501]").is_err());
    }

    #[test]
    fn bad_ranges_are_refused() {
        let huge = ["a[0-18446744073709551615]", "a[1-999]b[1-999]"];
        for bad in ["a[", "a]", "a[]", "a[3-1]", "a[x]", "a[1-]", "a b", "a[1-4/0]", "a[4/2]", "a[1:4:2:1]"]
            .iter()
            .chain(&huge)
        {
            assert!(expand(bad).is_err(), "{bad}");
        }
    }
}
