//! Small pieces that many pages share.

use maud::{Markup, html};
use serde_json::Value;
use strew_protocol::{Seconds, control::Rates, name::Name, units};
use strew_tracker::views::Silence;

/// A node or a sender that is out of touch. Every page says that in the same words.
#[derive(Clone, Copy)]
pub struct Silent {
    silence: Silence,
    now: Seconds,
}

impl Silent {
    pub fn new(silence: Silence, now: Seconds) -> Self {
        Self { silence, now }
    }

    pub fn seconds(self) -> Option<u64> {
        match self.silence {
            Silence::Since(since) => Some((self.now - since) as u64),
            Silence::SinceStart => None,
        }
    }

    /// For a badge.
    pub fn state(self) -> String {
        match self.seconds() {
            Some(seconds @ ..120) => format!("silent for {seconds} s"),
            Some(seconds @ ..7200) => format!("silent for {} min", seconds / 60),
            Some(seconds) => format!("silent for {} h", seconds / 3600),
            None => "silent so far".into(),
        }
    }

    pub fn remark(self) -> String {
        match self.silence {
            Silence::Since(since) => format!("out of touch since {}", units::date(since as u64)),
            Silence::SinceStart => "out of touch since this daemon became the leader".into(),
        }
    }
}

/// A node's zone, or else the rack that it has been found in, as `strew peers` shows that.
pub fn place(zone: Option<&Name>, rack: Option<usize>) -> Option<String> {
    zone.map(Name::to_string).or(rack.map(|number| format!("(rack-{number})")))
}

/// It is empty if there is no limit.
pub fn limits(Rates { max_upload, max_download }: Rates) -> String {
    let show = |(limit, direction): (Option<u64>, &str)| Some(format!("{} {direction}", rate(limit? as f64)));
    Vec::from_iter([(max_upload, "up"), (max_download, "down")].into_iter().filter_map(show)).join(", ")
}

/// Any value as the text that users see.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        Value::Object(pairs) => {
            pairs.iter().map(|(key, value)| format!("{key}={}", text(value))).collect::<Vec<_>>().join(", ")
        }
        other => other.to_string(),
    }
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| value.as_f64().unwrap_or(0.0) as u64)
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn rate(bytes_per_second: f64) -> String {
    units::rate(bytes_per_second as u64, 1.0)
}

/// The class that colours a state.
pub fn tone(state: &str) -> &'static str {
    match state {
        "ALIVE" | "DONE" | "FINISHED" | "EXITED" | "current" | "done" => "good",
        "RUNNING" | "FETCHING" | "SERVING" | "LAUNCHING" | "SUBMITTED" | "under way" => "busy",
        "SLOW" | "AWAY" | "WAITING" | "PARTIAL" | "UNKNOWN" | "RECOVERING" | "RELAUNCHING"
        | "DECOMMISSIONED" | "partial" | "unknown" => "slow",
        "DEAD" | "DOWN" | "FAILED" | "LOST" | "ERROR" | "damaged" | "failed" => "bad",
        _ if state.starts_with("silent") => "bad",
        _ => "calm",
    }
}

pub fn badge(state: &str) -> Markup {
    html! { span class={ "badge " (tone(state)) } { (state) } }
}

pub fn bar(share: f64, tone: &str) -> Markup {
    html! { progress class=(tone) aria-label="Share" max="1" value=(format!("{:.3}", if share.is_finite() { share } else { 0.0 })) {} }
}

/// It reads 100% only when nothing is missing.
pub fn percent(share: f64) -> String {
    format!("{}%", (share * 100.0).floor())
}

pub fn stats(pairs: &[(&str, String)]) -> Markup {
    html! { dl.stats { @for (name, value) in pairs { div { dt { (name) } dd { (value) } } } } }
}

pub fn card(title: &str, aside: Markup, body: Markup) -> Markup {
    html! { section.card data-id=(title) { div.head { h2 { (title) } (aside) } (body) } }
}

/// Text between backticks is a command.
pub fn advice(text: &str) -> Markup {
    html! { p.empty { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } } }
}

/// Sorts `n9` before `n10`.
pub fn natural(text: &str) -> (&str, usize, &str) {
    (text.trim_end_matches(|c: char| c.is_ascii_digit()), text.len(), text)
}

pub fn short_id(row: &Value) -> Markup {
    let id = text(&row["id"]);
    html! { code title=(id) { (format!("{id:.12}")) } }
}
