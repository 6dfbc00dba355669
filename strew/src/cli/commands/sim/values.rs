//! Values that read the same in a flag and in a scenario file.

use std::{fmt::Display, str::FromStr};

use anyhow::{Context, Error, Result, bail, ensure};
use serde::{Deserialize, Deserializer, de::Error as _};
use strew_protocol::{name::NAMES_MAX, spec::BlockSize};

use crate::cli::units;

/// A comma list. In a file it may also be an array.
#[derive(Clone)]
pub struct Many<T>(pub Vec<T>);

/// In a file, a string or a number.
#[derive(Clone, Copy)]
pub struct One<T>(pub T);

#[derive(Clone, Copy)]
pub struct Count(pub u32);
#[derive(Clone, Copy)]
pub struct Seed(pub u64);
#[derive(Clone, Copy)]
pub struct Size(pub u64);
#[derive(Clone, Copy)]
pub struct Block(pub BlockSize);
/// Bytes per second.
#[derive(Clone, Copy)]
pub struct Rate(pub f64);
#[derive(Clone, Copy)]
pub struct Time(pub f64);

/// Some of the hosts. The origin is 0, and the peers count from 1.
#[derive(Clone, Copy)]
pub enum Pick {
    Range(usize, usize),
    /// This percentage of the peers, evenly spread, so that a file fits any number of them.
    Share(f64),
}

impl<T: FromStr<Err: Display>> FromStr for Many<T> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split(',').map(|item| item.parse().map(|One(value)| value)).collect::<Result<_>>().map(Self)
    }
}

impl<T: FromStr<Err: Display>> FromStr for One<T> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().parse().map(Self).map_err(|error| anyhow::anyhow!("{error}"))
    }
}

fn text_of(value: toml::Value) -> Result<String> {
    Ok(match value {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => number.to_string(),
        other => bail!("a string or a number belongs here, not {}", other.type_str()),
    })
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Many<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let list = match toml::Value::deserialize(deserializer)? {
            toml::Value::Array(items) if items.is_empty() => Err(anyhow::anyhow!("the list is empty")),
            toml::Value::Array(items) => items
                .into_iter()
                .map(|item| text_of(item)?.parse().map(|One(value)| value))
                .collect::<Result<_>>()
                .map(Self),
            single => text_of(single).and_then(|text| text.parse()),
        };
        list.map_err(D::Error::custom)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for One<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text_of(toml::Value::deserialize(deserializer)?)
            .and_then(|text| text.parse())
            .map_err(D::Error::custom)
    }
}

impl FromStr for Count {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() < 2 || !text.starts_with('0'),
            "{text:?} starts with 0; write numbers without thousands separators"
        );
        match text.parse::<u64>().ok().with_context(|| format!("{text:?} is not a whole number"))? {
            0 => bail!("it must be at least 1, not 0"),
            count if count >= NAMES_MAX as u64 => {
                bail!("{count} is too large; a cluster has fewer than {NAMES_MAX} nodes")
            }
            count => Ok(Self(count as u32)),
        }
    }
}

impl FromStr for Seed {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().ok().map(Self).with_context(|| format!("{text:?} is not a whole number"))
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = units::parse_size(text)?;
        // `1,5GB` would otherwise be a sweep over one byte and five gigabytes.
        ensure!(
            bytes >= 1000 || text.ends_with(char::is_alphabetic),
            "the size {text:?} needs a unit, as in 512MiB or 1.5GB"
        );
        ensure!(bytes > 0, "the size must be at least one byte");
        Ok(Self(bytes))
    }
}

impl FromStr for Block {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        units::parse_block_size(text).map(Self)
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        units::parse_rate(text).map(|rate| Self(rate as f64))
    }
}

impl FromStr for Time {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const WEEK: f64 = 7.0 * 86_400.0;
        ensure!(
            text == "0" || text.ends_with(char::is_alphabetic),
            "the time {text:?} needs a unit, as in 2ms or 30s"
        );
        let seconds = units::parse_time(text)?.as_secs_f64();
        ensure!(seconds <= WEEK, "{text} is more than a week");
        Ok(Self(seconds))
    }
}

impl FromStr for Pick {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let percentage = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
        Ok(match (percentage, first.trim().parse(), last.trim().parse()) {
            _ if text == "origin" => Self::Range(0, 0),
            (Some(share @ 0.0..=100.0), ..) => Self::Share(share),
            (_, Ok(first), Ok(last)) if first <= last => Self::Range(first, last),
            _ => bail!(
                "{text:?} names no hosts; write origin, a number, a range such as 1-8, or a share such as 25%"
            ),
        })
    }
}

impl Pick {
    /// How many [`Self::hosts`] would give.
    pub fn count(self, peers: usize) -> usize {
        match self {
            Self::Range(first, last) => (last.min(peers) + 1).saturating_sub(first),
            Self::Share(share) => (peers as f64 * share / 100.0) as usize,
        }
    }

    pub fn hosts(self, peers: usize) -> Vec<usize> {
        match self {
            Self::Range(first, last) => (first..=last.min(peers)).collect(),
            Self::Share(share) => {
                let count = |hosts: usize| (hosts as f64 * share / 100.0).floor();
                (1..=peers).filter(|&host| count(host) > count(host - 1)).collect()
            }
        }
    }
}
