//! Sizes, rates and times, as we print them.

use std::time::Duration;

pub fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog2() / 10;
    match ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize] {
        "B" => format!("{bytes} B"),
        unit => format!("{:.1} {unit}", bytes as f64 / 1024_f64.powi(power as i32)),
    }
}

pub fn rate(bytes: u64, seconds: f64) -> String {
    format!("{}/s", size((bytes as f64 / seconds.max(1e-3)) as u64))
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.2} s"),
        ..120.0 => format!("{seconds:.1} s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}

/// `1 node`, `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn date(unix_seconds: u64) -> String {
    const YEAR_9999: u64 = 253_370_764_800;
    humantime::format_rfc3339_seconds(
        std::time::UNIX_EPOCH + Duration::from_secs(unix_seconds.min(YEAR_9999)),
    )
    .to_string()
}
