//! Sizes and times, as users type them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use strew_protocol::spec::BlockSize;
pub use strew_protocol::units::{count, date, rate, size, time};

/// A bare letter is binary, as is `MiB`; `MB` is decimal. A bare number is bytes.
pub fn parse_size(text: &str) -> Result<u64> {
    let advice = || format!("{text:?} is not a size; write one like 512M, 1.5GiB or 10GB");
    let (number, unit) = split_number(text).with_context(advice)?;
    let unit = unit.to_ascii_lowercase();
    let factor = match unit.as_bytes() {
        [] | [b'b'] => Some(1),
        [prefix] | [prefix, b'i'] | [prefix, b'i', b'b'] => scale(1024, *prefix),
        [prefix, b'b'] => scale(1000, *prefix),
        _ => None,
    };
    let factor = factor.with_context(advice)?;
    // Whole numbers stay exact.
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(factor).with_context(|| format!("{text} is too large"));
    }
    let bytes = number.parse::<f64>().ok().filter(|_| factor > 1).with_context(advice)? * factor as f64;
    ensure!(bytes < u64::MAX as f64, "{text} is too large");
    Ok(bytes.round() as u64)
}

/// Bytes per second, from `50Mbit`, `10Gbps` or `1.2GB/s`. `Mb/s` could be either, and is refused.
pub fn parse_rate(text: &str) -> Result<u64> {
    let advice = || format!("{text:?} is not a rate; write one like 50Mbit or 1.2GB/s");
    let (number, unit) = split_number(text).with_context(advice)?;
    let lower = unit.to_ascii_lowercase();
    let bits = ["bit", "bits", "bit/s", "bits/s"].into_iter().find_map(|suffix| lower.strip_suffix(suffix));
    let rate = match (bits.or(unit.strip_suffix("bps")), unit.strip_suffix("/s").or(unit.strip_suffix("ps")))
    {
        (Some(prefix), _) => parse_size(&format!("{number}{prefix}b")).map(|bits| bits / 8),
        (None, Some(bytes)) if !bytes.is_empty() && !bytes.ends_with('b') => {
            parse_size(&format!("{number}{bytes}"))
        }
        _ => bail!(advice()),
    };
    let rate = rate.ok().with_context(advice)?;
    ensure!(rate > 0, "the rate {text} is less than a byte per second");
    Ok(rate)
}

fn split_number(text: &str) -> Option<(&str, &str)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    (!number.is_empty()).then_some((number, unit.trim()))
}

fn scale(base: u64, prefix: u8) -> Option<u64> {
    b"kmgtp".iter().position(|&known| known == prefix).map(|power| base.pow(power as u32 + 1))
}

pub fn parse_block_size(text: &str) -> Result<BlockSize> {
    Ok(BlockSize::new(parse_size(text)?)?)
}

/// A bare number is seconds.
pub fn parse_time(text: &str) -> Result<Duration> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    let bare = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match bare.or_else(|| humantime::parse_duration(text).ok()) {
        Some(time) => Ok(time.min(CENTURY)),
        None => bail!("{text:?} is not a time; write one like 90s, 10m or 1h"),
    }
}

/// A bare number is refused, since other tools read it as mebibytes.
pub fn parse_memory(text: &str) -> Result<u64> {
    ensure!(
        split_number(text).is_none_or(|(_, unit)| !unit.is_empty()),
        "{text:?} has no unit; write one like 512M or 4G"
    );
    parse_size(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_mix_of_number_and_unit_is_read_or_refused() {
        let parts = [
            "",
            "0",
            "7",
            ".",
            "-",
            "e9",
            "18446744073709551616",
            "inf",
            " ",
            "K",
            "p",
            "iB",
            "bit",
            "/s",
            "y",
            "µ",
        ];
        let pairs: Vec<_> = parts.iter().flat_map(|a| parts.map(|b| [a, b].concat())).collect();
        for text in pairs.iter().flat_map(|a| pairs.iter().map(move |b| format!("{a}{b}"))) {
            assert!(
                parse_rate(&text).is_err() || parse_size(&text).is_err(),
                "{text:?} is both a rate and a size"
            );
            assert!(parse_time(&text).unwrap_or_default().as_secs() < 1 << 32);
        }
    }

    #[test]
    fn a_bare_letter_is_binary_and_mb_is_decimal() {
        let cases =
            [("512M", 512 << 20), ("2g", 2 << 30), ("1.5GiB", 3 << 29), ("10 GB", 10_000_000_000), ("7", 7)];
        for (text, bytes) in cases {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for bad in ["", "M", "-1M", "1.5", "1,5G", "1..2G", "3 bananas", "99999999P", "1e9"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_rate_needs_a_unit_that_tells_bits_from_bytes() {
        for text in ["80Mbit", "80 mbit/s", "80Mbps", "10MB/s", "0.01GBps", "80000kbit"] {
            assert_eq!(parse_rate(text).unwrap(), 10_000_000, "{text}");
        }
        assert_eq!(parse_rate("1MiB/s").unwrap(), 1 << 20);
        for bad in ["50", "50M", "50MB", "50Mb/s", "50/s", "0Mbit", "fast"] {
            assert!(parse_rate(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn times() {
        assert_eq!(parse_time("90s").unwrap(), parse_time("90").unwrap());
        assert_eq!(parse_time("10m").unwrap().as_secs(), 600);
        assert!(parse_time("-1").is_err() && parse_time("soon").is_err() && parse_time("nan").is_err());
    }
}
