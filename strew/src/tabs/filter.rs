//! Which rows of a table a reader means by what they have typed into its filter.

use serde_json::Value;
use strew_protocol::name::is_in_fold;

use super::{parts::text, table::Column};

/// Each term takes a pass over all rows.
const TERMS_MAX: usize = 16;

/// How well a row fits a term. Only the rows that fit best stay.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    No,
    /// As `gpu10` fits `gpu1`.
    LongerNumber,
    Yes,
    /// The row is that of the numbered node itself, and does not only mention it.
    Name,
}

pub fn keep_meant(rows: &mut Vec<&Value>, filter: &str, columns: &[Column]) {
    let terms = terms(&filter.to_lowercase());
    let mut is_meant = vec![true; rows.len()];
    for term in terms.iter().take(TERMS_MAX) {
        let fits = Vec::from_iter(rows.iter().map(|row| fit(row, term, columns)));
        let best = fits.iter().copied().fold(Fit::LongerNumber, Fit::max);
        for (is_meant, fit) in is_meant.iter_mut().zip(fits) {
            *is_meant &= fit == best;
        }
    }
    let mut is_meant = is_meant.into_iter();
    rows.retain(|_| is_meant.next() == Some(true));
}

/// A number belongs to the word before it, as in `rank 2`.
fn terms(filter: &str) -> Vec<String> {
    let mut terms = Vec::<String>::new();
    for word in filter.split_whitespace() {
        match terms.last_mut() {
            Some(last) if word.parse::<u64>().is_ok() && !ends_in_digit(last) => *last += &format!(" {word}"),
            _ => terms.push(word.into()),
        }
    }
    terms
}

fn fit(row: &Value, term: &str, columns: &[Column]) -> Fit {
    let cell = |field: &str| text(&row[field]).to_lowercase();
    let mut cells = columns.iter().filter(|(_, field, _)| row[field].is_string() || row[field].is_object());
    if let Some((key, value)) = term.split_once(['=', ' '])
        && !key.is_empty()
    {
        let headed = columns.iter().filter(|(heading, ..)| heading.eq_ignore_ascii_case(key));
        let has_value = |cell: String| cell == value || is_in_fold(&cell, value) || is_in_fold(value, &cell);
        if headed.map(|&(_, field, _)| field).chain([key]).map(cell).any(has_value) {
            return Fit::Yes;
        }
    }
    if term.contains('=') {
        // A label, or a part of a selector.
        let has_pair = cells.any(|(_, field, _)| cell(field).split([',', ' ']).any(|pair| pair == term));
        return if has_pair { Fit::Yes } else { Fit::No };
    }
    if (ends_in_digit(term) || term.contains('[')) && is_in_fold(term, &cell("name")) {
        return Fit::Name;
    }
    cells.map(|(_, field, _)| fit_of_cell(&cell(field), term)).max().unwrap_or(Fit::No)
}

fn fit_of_cell(cell: &str, term: &str) -> Fit {
    if is_in_fold(term, cell) || cell.split([' ', ';', ':']).any(|list| is_in_fold(list, term)) {
        return Fit::Yes;
    }
    let fit_at = |(start, _): (usize, &str)| {
        let goes_on = cell[start + term.len()..].starts_with(|c: char| c.is_ascii_digit());
        if ends_in_digit(term) && goes_on { Fit::LongerNumber } else { Fit::Yes }
    };
    cell.match_indices(term).map(fit_at).max().unwrap_or(Fit::No)
}

fn ends_in_digit(text: &str) -> bool {
    text.ends_with(|c: char| c.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::tabs::table::Show::Plain;

    #[test]
    fn a_filter_keeps_the_rows_that_are_meant() {
        let columns = [
            ("Name", "name"),
            ("Zone", "place"),
            ("", "labels"),
            ("", "process"),
            ("", "on"),
            ("Attempt", "try"),
        ]
        .map(|(heading, field)| (heading, field, Plain));
        let rows = [
            json!({ "name": "gpu1", "place": "West", "labels": { "pool": "a" }, "process": "rank 2", "try": 1 }),
            json!({ "name": "gpu10", "place": "western", "labels": { "pool": "ab" }, "process": "rank 20", "try": 2 }),
            json!({ "name": "gpu2", "process": "rank 12", "on": "the origin, cn[01-04,07].lan,gpu[1-3]", "hidden": "secret" }),
        ];
        for (filter, meant) in [
            ("", "gpu1 gpu10 gpu2"),
            ("GPU", "gpu1 gpu10 gpu2"),
            ("gpu1", "gpu1"),
            ("name=gpu1", "gpu1"),
            ("name=gpu", ""),
            ("gpu[2-10]", "gpu10 gpu2"),
            ("gpu3", "gpu2"),
            ("cn03.lan", "gpu2"),
            ("cn3.lan", ""),
            ("cn05.lan", ""),
            ("rank 2", "gpu1"),
            ("rank 1", "gpu2"),
            ("rank 7", ""),
            ("attempt 2", "gpu10"),
            ("west", "gpu1 gpu10"),
            ("zone=west", "gpu1"),
            ("pool=a", "gpu1"),
            ("west pool=ab", "gpu10"),
            ("western rank 2", ""),
            ("secret", ""),
            ("[ = ]", ""),
        ] {
            let mut kept = Vec::from_iter(&rows);
            keep_meant(&mut kept, filter, &columns);
            assert_eq!(
                Vec::from_iter(kept.iter().map(|row| text(&row["name"]))).join(" "),
                meant,
                "{filter}"
            );
        }
    }
}
