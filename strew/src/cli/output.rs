//! Results go to standard output, all else to standard error. A reader that has left is no error.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::OnceLock,
};

use strew_protocol::{
    control::{Activity, TargetState, Wait},
    name::{self, Name},
};

/// The first error that has cost a line. The command goes on, since its work may matter more than its report.
static WRITE_ERROR: OnceLock<io::Error> = OnceLock::new();

pub fn line(text: &str) {
    if let Err(error) = writeln!(io::stdout(), "{text}")
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        let _ = WRITE_ERROR.set(error);
    }
}

/// Why a result is missing from standard output, if one is.
pub fn write_error() -> Option<&'static io::Error> {
    WRITE_ERROR.get()
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn json(value: &serde_json::Value) {
    line(&value.to_string());
}

/// Aligns the columns under a heading.
pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}", width.min(200))).collect();
        line(cells.join("  ").trim_end());
    }
}

/// A cell that may have nothing in it.
pub fn or_dash(text: String) -> String {
    if text.is_empty() { "-".into() } else { text }
}

/// Each remark once, with the folded names of the nodes that it is about.
pub fn groups<'a>(
    remarks: impl Iterator<Item = (&'a Name, String)>,
) -> impl Iterator<Item = (String, String)> {
    let mut groups = BTreeMap::<String, Vec<&Name>>::new();
    remarks.for_each(|(name, remark)| groups.entry(remark).or_default().push(name));
    groups.into_iter().map(|(remark, names)| (name::fold(names), remark))
}

/// The end of a progress line: what the nodes are doing that have nothing to show.
pub fn waits<'a>(states: impl Iterator<Item = (&'a Name, &'a TargetState)>) -> String {
    let remarks = states.filter_map(|(name, state)| match state {
        TargetState::Waiting(Wait { activity: Activity::Stalled, .. }) => Some((name, "no progress".into())),
        TargetState::Waiting(Wait { activity, .. }) => Some((name, activity.to_string())),
        _ => None,
    });
    groups(remarks).map(|(names, remark)| format!(", {remark} on {names}")).collect()
}
