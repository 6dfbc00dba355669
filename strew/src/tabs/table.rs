//! A table of JSON objects. The server sorts, filters and pages it, so that a page stays small at any size.

use maud::{Markup, html};
use serde_json::Value;
use strew_protocol::units;
use strew_ui::Request;

use super::{
    filter,
    parts::{self, natural, number, text},
};

const ROWS_SHOWN: usize = 100;
/// An address with its port. A longer cell may break within a word, and on a narrow screen gets a line of its own.
const SHORT_CHARS_MAX: usize = 21;

/// A heading, the field that it sorts by, and how that is shown.
pub type Column = (&'static str, &'static str, Show);

#[derive(Clone, Copy)]
pub enum Show {
    Plain,
    /// It may wrap.
    Prose,
    Bytes,
    Rate,
    Time,
    State,
    /// A share of 1, in the colour of the row's `state`.
    Progress,
    /// Against the total in this other field.
    CountOf(&'static str),
    BytesOf(&'static str),
    /// Gets the whole row.
    With(fn(&Value) -> Markup),
    /// The same, and it may wrap.
    ProseWith(fn(&Value) -> Markup),
}

pub struct Table<'a> {
    /// Starts the names of its values in the query.
    pub id: &'a str,
    pub title: &'a str,
    /// What to do about a table without rows.
    pub empty: &'a str,
    pub columns: &'a [Column],
    /// The fields that tell a row from all others, so that an open page can follow it when it moves.
    pub key: &'a [&'a str],
}

impl Table<'_> {
    pub fn render(&self, all: &[Value], request: &Request) -> Markup {
        if all.is_empty() {
            return parts::card(self.title, html! {}, parts::advice(self.empty));
        }
        let [filter_key, sort_key, page_key] =
            ["filter", "sort", "page"].map(|name| format!("{}-{name}", self.id));
        let [filter, sort, page] =
            [&filter_key, &sort_key, &page_key].map(|key| request.get(key).unwrap_or_default());
        let rows = self.arrange(all, filter, sort);
        let pages = rows.len().div_ceil(ROWS_SHOWN).max(1);
        let page = page.parse().unwrap_or(1).clamp(1, pages);
        let turn = |page: usize| request.link(&[(&page_key, &page.to_string())]);
        let search = html! {
            input type="search" name=(filter_key) value=(filter) data-resets=(page_key) placeholder="Filter" aria-label={ "Filter " (self.title) };
        };
        let body = html! {
            div.scroll tabindex="0" role="group" aria-label=(self.title) { table id=(self.id) {
                thead { tr { @for &(heading, field, _) in self.columns {
                    @let order = (sort.trim_start_matches('-') == field).then_some(if sort == field { "ascending" } else { "descending" });
                    @let next = if sort == field { format!("-{field}") } else { field.into() };
                    th scope="col" aria-sort=[order] { @if !heading.is_empty() { a data-stays href=(request.link(&[(&sort_key, &next), (&page_key, "")])) { (heading) } } }
                } } }
                tbody { @for row in rows.iter().skip((page - 1) * ROWS_SHOWN).take(ROWS_SHOWN) {
                    @let key = Vec::from_iter(self.key.iter().map(|field| text(&row[field])));
                    tr data-id=(key.join(" ")) { @for column in self.columns { (cell(row, column)) } }
                } }
            } }
            @if rows.is_empty() { p.empty { "No row matches the filter." } }
            @if pages > 1 { p.pager {
                span.muted { "Page " (page) " of " (pages) ", " (rows.len()) " rows" }
                @if page > 1 { a data-stays href=(turn(page - 1)) { "Previous" } }
                @if page < pages { a data-stays href=(turn(page + 1)) { "Next" } }
            } }
        };
        parts::card(self.title, search, body)
    }

    fn arrange<'r>(&self, all: &'r [Value], filter: &str, sort: &str) -> Vec<&'r Value> {
        let mut rows = Vec::from_iter(all);
        filter::keep_meant(&mut rows, filter, self.columns);
        let field = sort.trim_start_matches('-');
        if self.columns.iter().any(|column| column.1 == field) {
            // Figures here are never negative, so their bits sort as they do.
            rows.sort_by_cached_key(|row| {
                let shown = text(&row[field]);
                let (stem, length, _) = natural(&shown);
                (row[field].as_f64().map(f64::to_bits), stem.to_owned(), length, shown)
            });
            if sort != field {
                rows.reverse();
            }
        }
        rows
    }
}

fn cell(row: &Value, &(heading, field, show): &Column) -> Markup {
    let chars = text(&row[field]).chars().count();
    let is_prose = matches!(show, Show::Prose | Show::ProseWith(_));
    html! {
        td.prose[is_prose].long[is_prose && chars > SHORT_CHARS_MAX].blank[chars == 0] data-heading=(heading) {
            (content(row, field, show))
        }
    }
}

fn content(row: &Value, field: &str, show: Show) -> Markup {
    let (value, figure) = (&row[field], row[field].as_f64().unwrap_or(0.0));
    let gauge = |total: &str| parts::bar(figure / number(&row[total]) as f64, "busy");
    html! { @match show {
        _ if text(value).is_empty() => span.muted { "–" },
        Show::With(show) | Show::ProseWith(show) => (show(row)),
        Show::Plain | Show::Prose => (text(value)),
        Show::Bytes => (units::size(number(value))),
        Show::Rate => (parts::rate(figure)),
        Show::Time => (units::time(figure)),
        Show::State => (parts::badge(&text(value))),
        Show::Progress => { (parts::bar(figure, parts::tone(&text(&row["state"])))) (parts::percent(figure)) },
        Show::CountOf(total) if number(&row[total]) == 0 => (number(value)),
        Show::CountOf(total) => { (gauge(total)) (number(value)) " of " (number(&row[total])) },
        Show::BytesOf(total) => { (gauge(total)) (units::size(number(value))) " of " (units::size(number(&row[total]))) },
    } }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rows_sort_by_value() {
        let table = Table {
            id: "",
            title: "",
            empty: "",
            columns: &[("", "name", Show::Plain), ("", "size", Show::Bytes)],
            key: &[],
        };
        let rows = [("n10", 9.5), ("n9", 100.0), ("m", 20.0)]
            .map(|(name, size)| json!({ "name": name, "size": size }));
        let names = |filter, sort| {
            Vec::from_iter(table.arrange(&rows, filter, sort).iter().map(|row| text(&row["name"])))
        };
        assert_eq!(names("", "name"), ["m", "n9", "n10"]);
        assert_eq!(names("", "-size"), ["n9", "m", "n10"]);
        assert_eq!(names("n", "unknown"), ["n10", "n9"]);
    }
}
