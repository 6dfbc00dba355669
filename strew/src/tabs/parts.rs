//! Small pieces that many pages share.

use maud::{Markup, html};
use serde_json::Value;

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
    strew_protocol::units::rate(bytes_per_second as u64, 1.0)
}

/// The class that colours a state.
pub fn tone(state: &str) -> &'static str {
    match state {
        "ALIVE" | "DONE" | "FINISHED" | "EXITED" | "current" => "good",
        "RUNNING" | "FETCHING" | "SERVING" | "LAUNCHING" | "SUBMITTED" => "busy",
        "SLOW" | "AWAY" | "WAITING" | "PARTIAL" | "UNKNOWN" | "RECOVERING" | "RELAUNCHING"
        | "DECOMMISSIONED" => "slow",
        "DEAD" | "DOWN" | "FAILED" | "LOST" | "ERROR" | "damaged" => "bad",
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
    html! { section.card { div.head { h2 { (title) } (aside) } (body) } }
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
